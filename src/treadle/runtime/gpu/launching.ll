; What is done for each launch, so that none costs a return to Python. launching.py fills in the names that follow a
; dollar sign.

; The context's `launch`. A call of a kernel's stub becomes a row: the stub's place among the stubs, the model's step
; and the arguments. A reader's goes to `on_read`. Any other function is a step, and is run.
define i32 @record(ptr %recorder, ptr %function, ptr %workspace, ptr %args, i64 %index) nounwind {
entry:
  %step.at = getelementptr i64, ptr %recorder, i64 $call_index
  %stubs = call ptr @pointer(ptr %recorder, i64 $stubs)
  %stub_count = call i64 @number(ptr %recorder, i64 $stub_count)
  %address = ptrtoint ptr %function to i64
  br label %search
search:
  %low = phi i64 [ 0, %entry ], [ %low.next, %halve ]
  %high = phi i64 [ %stub_count, %entry ], [ %high.next, %halve ]
  %is_absent = icmp eq i64 %low, %high
  br i1 %is_absent, label %step, label %probe
probe:
  %sum = add i64 %low, %high
  %middle = lshr i64 %sum, 1
  %stub = call i64 @number(ptr %stubs, i64 %middle)
  %is_found = icmp eq i64 %stub, %address
  br i1 %is_found, label %found, label %halve
halve:
  %is_later = icmp ult i64 %stub, %address
  %after = add i64 %middle, 1
  %low.next = select i1 %is_later, i64 %after, i64 %low
  %high.next = select i1 %is_later, i64 %high, i64 %middle
  br label %search

step:
  store i64 %index, ptr %step.at
  %status = call i32 %function(ptr %recorder, ptr %workspace, ptr %args)
  %has_failed = icmp ne i32 %status, 0
  br i1 %has_failed, label %failed, label %stepped
failed:
  ret i32 %status
stepped:
  %after_step = call i32 @notify(ptr %recorder, i64 $on_step, ptr %args)
  store i64 -1, ptr %step.at
  ret i32 %after_step

found:
  %lengths = call ptr @pointer(ptr %recorder, i64 $lengths)
  %length = call i64 @number(ptr %lengths, i64 %middle)
  %is_reader = icmp eq i64 %length, 0
  br i1 %is_reader, label %read, label %launch
read:
  %after_read = call i32 @notify(ptr %recorder, i64 $on_read, ptr %args)
  ret i32 %after_read

launch:
  %next.at = getelementptr i64, ptr %recorder, i64 $next_row
  %row = load ptr, ptr %next.at
  %row.step = getelementptr i64, ptr %row, i64 1
  %row.args = getelementptr i64, ptr %row, i64 2
  %current = load i64, ptr %step.at
  store i64 %middle, ptr %row
  store i64 %current, ptr %row.step
  br label %copy
copy:
  %position = phi i64 [ 0, %launch ], [ %position.next, %copy ]
  %arg = call i64 @number(ptr %args, i64 %position)
  %arg.to = getelementptr i64, ptr %row.args, i64 %position
  store i64 %arg, ptr %arg.to
  %position.next = add i64 %position, 1
  %has_more = icmp ult i64 %position.next, %length
  br i1 %has_more, label %copy, label %copied
copied:
  %row_bytes = call i64 @number(ptr %recorder, i64 $row_bytes)
  %next = getelementptr i8, ptr %row, i64 %row_bytes
  store ptr %next, ptr %next.at
  %end = call ptr @pointer(ptr %recorder, i64 $end)
  %is_full = icmp eq ptr %next, %end
  br i1 %is_full, label %full, label %recorded
full:
  %after_full = call i32 @notify(ptr %recorder, i64 $on_full, ptr %args)
  ret i32 %after_full
recorded:
  ret i32 0
}

; Calls the function in a field, unless that is null.
define internal i32 @notify(ptr %recorder, i64 %field, ptr %args) nounwind {
entry:
  %callback = call ptr @pointer(ptr %recorder, i64 %field)
  %is_null = icmp eq ptr %callback, null
  br i1 %is_null, label %skip, label %call
call:
  %status = call i32 %callback(ptr %args)
  ret i32 %status
skip:
  ret i32 0
}

; Each row is a function and its arguments. Stops at the first that returns a status other than 0, which it leaves in
; `status`, and returns how many came before. The caller clears the stack, so a function may take fewer arguments.
define i64 @call_each(ptr %rows, i64 %count, ptr %status) nounwind {
entry:
  br label %test
test:
  %done = phi i64 [ 0, %entry ], [ %done.next, %call ]
  %is_over = icmp eq i64 %done, %count
  br i1 %is_over, label %over, label %call
call:
  %row = getelementptr [$call_words x i64], ptr %rows, i64 %done
  %function = load ptr, ptr %row
  $load_arguments
  %result = call i32 %function($arguments)
  store i32 %result, ptr %status
  %done.next = add i64 %done, 1
  %has_failed = icmp ne i32 %result, 0
  br i1 %has_failed, label %over, label %test
over:
  ret i64 %done
}

define internal i64 @number(ptr %words, i64 %index) nounwind {
  %at = getelementptr i64, ptr %words, i64 %index
  %value = load i64, ptr %at
  ret i64 %value
}

define internal ptr @pointer(ptr %words, i64 %index) nounwind {
  %at = getelementptr i64, ptr %words, i64 %index
  %value = load ptr, ptr %at
  ret ptr %value
}
