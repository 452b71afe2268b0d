#include "latch.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

struct Watcher {
    Watcher *next;
    Notifier *notifier;
    uint64_t token;
    Stage until;
};

struct Notifier {
    int fd;
    size_t references; /* its owner, and each watcher that has not fired */
    Watcher *due, **due_end;
};

/* One lock for all: it is held for a few pointer moves, and latches outlive their engines. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void take_lock(void) { pthread_mutex_lock(&lock); }
static void drop_lock(void) { pthread_mutex_unlock(&lock); }

void latch_setup(void) { pthread_atfork(take_lock, drop_lock, drop_lock); }

Notifier *notifier_new(void) {
    int fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (fd < 0)
        return NULL;
    Notifier *notifier = allocate(sizeof *notifier);
    *notifier = (Notifier){.fd = fd, .references = 1, .due_end = &notifier->due};
    return notifier;
}

static void release_locked(Notifier *notifier) {
    if (--notifier->references)
        return;
    for (Watcher *watcher = notifier->due, *next; watcher; watcher = next) {
        next = watcher->next;
        free(watcher);
    }
    close(notifier->fd);
    free(notifier);
}

void notifier_release(Notifier *notifier) {
    take_lock();
    release_locked(notifier);
    drop_lock();
}

int notifier_fd(const Notifier *notifier) { return notifier->fd; }

size_t notifier_take(Notifier *notifier, uint64_t *tokens, size_t room) {
    size_t count = 0;
    eventfd_t rings;
    eventfd_read(notifier->fd, &rings);
    take_lock();
    while (notifier->due && count < room) {
        Watcher *watcher = notifier->due;
        notifier->due = watcher->next;
        tokens[count++] = watcher->token;
        free(watcher);
    }
    bool more = notifier->due;
    if (!more)
        notifier->due_end = &notifier->due;
    drop_lock();
    if (more)
        eventfd_write(notifier->fd, 1);
    return count;
}

bool latch_watch(Latch *latch, Stage until, Notifier *notifier, uint64_t token) {
    Watcher *watcher = allocate(sizeof *watcher);
    take_lock();
    bool pending = latch_stage(latch) < until;
    if (pending) {
        *watcher = (Watcher){latch->watchers, notifier, token, until};
        latch->watchers = watcher;
        notifier->references++;
    }
    drop_lock();
    if (!pending)
        free(watcher);
    return pending;
}

static void remove_locked(Watcher **link) {
    Watcher *watcher = *link;
    *link = watcher->next;
    release_locked(watcher->notifier);
    free(watcher);
}

void latch_unwatch(Latch *latch, Notifier *notifier, uint64_t token) {
    take_lock();
    for (Watcher **link = &latch->watchers; *link; link = &(*link)->next)
        if ((*link)->notifier == notifier && (*link)->token == token) {
            remove_locked(link);
            break;
        }
    drop_lock();
}

void latch_clear(Latch *latch) {
    take_lock();
    while (latch->watchers)
        remove_locked(&latch->watchers);
    drop_lock();
}

static void deliver(Watcher *watcher) {
    Notifier *notifier = watcher->notifier;
    watcher->next = NULL;
    take_lock();
    bool first = !notifier->due;
    *notifier->due_end = watcher;
    notifier->due_end = &watcher->next;
    drop_lock();
    /* Outside the lock: the thread that this wakes may take our core, and wants the lock. */
    if (first)
        eventfd_write(notifier->fd, 1);
    notifier_release(notifier);
}

void latch_advance(Latch *latch, Stage stage) {
    Watcher *fired = NULL;
    take_lock();
    for (Watcher **link = &latch->watchers; *link;) {
        Watcher *watcher = *link;
        if (watcher->until > stage) {
            link = &watcher->next;
            continue;
        }
        *link = watcher->next;
        watcher->next = fired;
        fired = watcher;
    }
    atomic_store_explicit(&latch->stage, stage, memory_order_release);
    drop_lock();
    for (Watcher *next; fired; fired = next) {
        next = fired->next;
        deliver(fired);
    }
}
