// Short loops, with pauses in which the threads fall asleep and changes in their number. Run under
// ThreadSanitizer.
#include <unistd.h>

#include "kernels.h"
#include "pool.h"

enum { MAX_TASKS = 37 };

static void count_run(void *context, int64_t index) { ((int *)context)[index]++; }

int main(void) {
    for (int loop = 0; loop < 20000; loop++) {
        if (loop % 1000 == 0)
            tg_set_threads(1 + loop / 1000 % 5);
        if (loop % 700 == 0)
            usleep(8000);
        int runs[MAX_TASKS] = {0}, count = loop % MAX_TASKS;
        parallel_for(count_run, runs, count);
        for (int index = 0; index < MAX_TASKS; index++)
            if (runs[index] != (index < count))
                return 1;
    }
    return 0;
}
