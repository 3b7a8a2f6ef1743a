"""Running a kernel's real machine code on Bochs's Sapphire Rapids, with no operating system. It takes Bochs 3."""

import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np

import treadle as td
from treadle.codegen.llvm.module import emit_llvm
from treadle.runtime.abi import CONTEXT_FIELDS, symbol
from treadle.runtime.native import compile_object

_MAIN = """
typedef int Task(void *, void *, long, long, long);
int {entry}(void *, void *, void *);
static int parallel(void *context, Task *task, void *closure, long count) {{
    return task(context, closure, 0, count, 0);
}}
static void *context[{fields}] = {{[{parallel}] = parallel, [{threads}] = (void *)1}};
extern char {names};
static void *args[] = {{{addresses}}};
__attribute__((section(".entry"))) void enter(void) {{
    if ({entry}(context, (void *)(64 << 20), args)) return;
    for (long i = 0; i < 2 * {result_bytes}; i++) {{
        char digit = "0123456789abcdef"[(unsigned char){result}[i / 2] >> (i % 2 ? 0 : 4) & 15];
        __asm__ volatile("outb %0, $0xe9" : : "a"(digit));
    }}
}}
"""
_SCRIPT = """SECTIONS {
    .all 0x100000 : { *(.entry) *(.text*) *(.rodata*) *(.data*) *(.got*) *(.bss*) }
    /DISCARD/ : { *(.eh_frame) *(.note*) }
}"""
_SETTINGS = """
cpu: model=sapphire_rapids, reset_on_triple_fault=0
memory: guest=128, host=128
romimage: file=reset.bin, address=0xffff0000
vgaromimage: file=vga.bin
optramimage1: file=program.bin, address=0x100000
display_library: term
sound: driver=dummy
port_e9_hack: enabled=1
panic: action=fatal
log: log.txt
"""


@cache
def is_available():
    if not (shutil.which("bochs") and shutil.which("cc")):
        return False
    listing = subprocess.run(["bochs", "--help", "cpu"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return "sapphire_rapids" in listing.stdout


def result_of(func, target, arrays, folder):
    """The last of the arrays after the function has run on them. Its shapes must be static."""

    def run(*command):
        subprocess.run(command, cwd=folder, check=True)

    names, result = [f"array{number}" for number in range(len(arrays))], arrays[-1]
    (folder / "kernel.o").write_bytes(compile_object(emit_llvm({"main": td.lower(func)}, target), target))
    for name, array in zip(names, arrays):
        (folder / name).write_bytes(array.tobytes())
    (folder / "arrays.s").write_text("".join(f'.data\n.align 64\n.globl {x}\n{x}: .incbin "{x}"\n' for x in names))
    main = _MAIN.format(
        entry=symbol("main"),
        fields=len(CONTEXT_FIELDS),
        **{field: CONTEXT_FIELDS.index(field) for field in ("parallel", "threads")},
        names=", ".join(f"{name}[]" for name in names),
        addresses=", ".join(names),
        result=names[-1],
        result_bytes=result.nbytes,
    )
    for name, text in {"main.c": main, "script.ld": _SCRIPT, "bochsrc": _SETTINGS}.items():
        (folder / name).write_text(text)
    (folder / "vga.bin").write_bytes(b"\x55\xaa\x01".ljust(512, b"\0"))
    bare = ["cc", "-nostdlib", "-static", "-no-pie", "-Wl,--oformat=binary,--build-id=none,-z,noexecstack"]
    run(*bare, "-Wl,-Ttext=0,-e,0", Path(__file__).with_name("reset.s"), "-o", "reset.bin")
    run(*bare, "-O1", "-fno-stack-protector", "-Wl,-T,script.ld", "main.c", "arrays.s", "kernel.o", "-o", "program.bin")
    command = ["env", "TERM=vt100", "bochs", "-q", "-f", "bochsrc"]
    done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=100)
    digits = re.search(rb"[0-9a-f]{%d}" % (2 * result.nbytes), done.stdout)
    assert digits, done.stderr.decode() + (folder / "log.txt").read_text()[-3000:]
    return np.frombuffer(bytes.fromhex(digits[0].decode()), result.dtype).reshape(result.shape)
