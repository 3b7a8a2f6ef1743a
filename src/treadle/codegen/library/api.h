/* A model compiled by Treadle. The library holds its code and its weights, and needs only libc and libm.
 *
 * Its tensors are dense and row-major. A bool is a uint8_t, and half precision is its bits in a uint16_t.
$tensors
 */
#ifndef ${NAME}_H
#define ${NAME}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { ${NAME}_INPUTS = $input_count, ${NAME}_OUTPUTS = $output_count };
enum { ${NAME}_OK, ${NAME}_FAILED, ${NAME}_BUSY };

/* The working memory of one call at a time. Instances share the weights, and different ones may run at once. */
typedef struct ${name}_instance ${name}_instance;

typedef struct {
    const char *name;              /* UTF-8 */
    const char *dtype;             /* NumPy's name for it, such as "float32" */
    int64_t element_bytes;
    int64_t rank;
    const int64_t *shape;          /* -1 for a size that varies from call to call */
    const char *const *size_names; /* the name of each such size, and NULL for the others */
} ${name}_description;

typedef struct {
    const void *data; /* aligned to its elements */
    size_t bytes;
    int64_t rank;
    const int64_t *shape;
} ${name}_tensor;

/* `threads` is at most $max_threads; 0 is as many as the process has cores. Gives NULL if it fails, as it does on a CPU
 * that lacks the library's instructions. */
${name}_instance *${name}_create(int threads);

int ${name}_input_count(void);
int ${name}_output_count(void);

/* NULL if there is none at that position. */
const ${name}_description *${name}_input(int position);
const ${name}_description *${name}_output(int position);

/* Checks the inputs, runs the model and fills in the outputs. Their data and shapes belong to the instance. They last
 * until its next successful run has returned, so they may be that run's inputs. State that is passed back so is
 * changed in place, even by a run that fails.
 *
 * Gives ${NAME}_OK, ${NAME}_FAILED, or ${NAME}_BUSY if another thread is running this instance. */
int ${name}_run(${name}_instance *instance, const ${name}_tensor *inputs, ${name}_tensor *outputs);

/* Why the instance's last run failed, or "" if it did not. For NULL, why ${name}_create last failed. */
const char *${name}_last_error(const ${name}_instance *instance);

/* NULL is allowed. */
void ${name}_destroy(${name}_instance *instance);

#ifdef __cplusplus
}
#endif

#endif
