// A thread pool for loops that last microseconds.
#pragma once

#include <stdint.h>

typedef void Task(void *context, int64_t index);

// Runs `task` for each index below `count`, and returns when all have run. The caller takes part.
void parallel_for(Task *task, void *context, int64_t count);

int32_t thread_count(void);
