// attnd's allocator is jemalloc. glibc's either returns each large message's memory to the system,
// for the next to fault in again, or lets its many arenas creep up for good. This one keeps what is
// freed for ten seconds.

#include <jemalloc/jemalloc.h>

// A thread does the returning, even when the server is idle. Large blocks are treated as any other.
const char* malloc_conf = "background_thread:true,oversize_threshold:0";
