/* A handle is a table index joined to a serial number that is never given out twice. */
#include "driver.h"

#define INDEX_BITS 24

static struct slot {
    uintptr_t handle;
    enum handle_kind kind;
    void *object;
    size_t next_free;
} *slots;
static size_t slot_count = 1, slot_capacity, first_free; /* Slot 0 ends the free list. */

static size_t index_of(const void *handle) {
    return (uintptr_t)handle >> 4 & (((size_t)1 << INDEX_BITS) - 1);
}

void *handle_open(enum handle_kind kind, void *object) {
    static uintptr_t serial;
    size_t index = first_free ? first_free : slot_count++;
    if (first_free)
        first_free = slots[index].next_free;
    if (index >= slot_capacity) {
        slot_capacity = 2 * index + 64;
        if (!(slots = realloc(slots, slot_capacity * sizeof *slots)))
            abort();
    }
    slots[index] = (struct slot){(++serial << INDEX_BITS | index) << 4, kind, object, 0};
    return (void *)slots[index].handle;
}

void *handle_find(enum handle_kind kind, const void *handle) {
    size_t index = index_of(handle);
    if (index == 0 || index >= slot_count || slots[index].handle != (uintptr_t)handle)
        return NULL;
    return slots[index].kind == kind ? slots[index].object : NULL;
}

void *handle_use(enum handle_kind kind, const void *handle, const char *call) {
    static const char *const names[] = {NULL, "stream", "event", "graph", "executable graph"};
    void *object = handle_find(kind, handle);
    if (!object)
        standin_violation("%s: %p is not a live %s; the real driver may crash on it", call, handle,
                          names[kind]);
    return object;
}

void handle_close(const void *handle) {
    size_t index = index_of(handle);
    slots[index] = (struct slot){.next_free = first_free};
    first_free = index;
}
