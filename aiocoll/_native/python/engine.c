/* Engine and Scope. */
#include "objects.h"

#include "../nccl/launcher.h"
#include "../shm/shm.h"

static bool read_fds(PyObject *list, int *fds, int size) {
    for (int rank = 0; rank < size && !PyErr_Occurred(); rank++) {
        PyObject *fd = PyList_GetItem(list, rank);
        fds[rank] = fd ? (int)PyLong_AsLong(fd) : -1;
    }
    return !PyErr_Occurred();
}

static int engine_init(EngineObject *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"segment",    "log_rank", "doorbells",    "lifelines",
                            "service_fd", "rank",     "size",         "on_gpu",
                            "direct",     "may_spin", "peer_timeout", "shortest_peer_timeout",
                            NULL};
    PyObject *doorbell_list, *lifeline_list, *peer_timeout, *shortest;
    int log_rank, on_gpu, direct, may_spin, doorbells[MAX_RANKS];
    EngineOptions options;
    if (!PyArg_ParseTupleAndKeywords(
            args, keywords, "w*iO!O!iiipppOO", names, &self->segment, &log_rank, &PyList_Type,
            &doorbell_list, &PyList_Type, &lifeline_list, &options.service_fd, &options.rank,
            &options.size, &on_gpu, &direct, &may_spin, &peer_timeout, &shortest))
        return -1;
    int log_size = (int)PyList_Size(doorbell_list);
    if (log_size > MAX_RANKS || log_rank >= log_size) {
        PyErr_SetString(PyExc_ValueError, "the log has too many ranks, or too few");
        return -1;
    }
    if (!read_fds(doorbell_list, doorbells, log_size) ||
        !read_fds(lifeline_list, options.lifelines, log_size) ||
        !seconds_to_ns(peer_timeout, &options.peer_timeout) ||
        !seconds_to_ns(shortest, &options.shortest_peer_timeout))
        return -1;
    options.direct = direct;
    options.may_spin = may_spin;
    self->on_gpu = on_gpu;
    self->birth_forks = forks;

    Engine *engine = &self->engine;
    char *memory = self->segment.buf;
    log_attach(&engine->log, memory, log_rank, log_size, doorbells);
    Backend *backend = on_gpu ? launcher_new(engine)
                              : shm_new(engine, memory + round_up(log_bytes(log_size), 4096));
    errno = engine_start(engine, backend, &options);
    self->ready = true;
    if (errno)
        PyErr_SetFromErrno(PyExc_OSError);
    return PyErr_Occurred() ? -1 : 0;
}

void release_successes(EngineObject *self) {
    for (Op *op = engine_reap(&self->engine, false), *next; op; op = next) {
        next = op->next;
        Py_DECREF((PyObject *)ticket_of(op));
    }
}

static PyObject *engine_reap_all(EngineObject *self, PyObject *unused) {
    (void)unused;
    PyObject *failures = PyList_New(0);
    if (!failures || self->birth_forks != forks)
        return failures;
    release_successes(self);
    for (Op *op = engine_reap(&self->engine, true), *next; op; op = next) {
        next = op->next;
        if (failures && PyList_Append(failures, (PyObject *)ticket_of(op)) < 0)
            Py_CLEAR(failures);
        Py_DECREF((PyObject *)ticket_of(op));
    }
    return failures;
}

static PyObject *engine_announce_method(EngineObject *self, PyObject *args) {
    int type;
    const char *text;
    Py_ssize_t length;
    ScopeObject *scope = NULL;
    if (!PyArg_ParseTuple(args, "iy#|O!", &type, &text, &length, ScopeType, &scope))
        return NULL;
    if (engine_is_usable(self) && !(scope && scope->closed))
        engine_announce(&self->engine, type, scope ? &scope->scope : NULL, text, (size_t)length);
    if (scope)
        scope->closed = true;
    Py_RETURN_NONE;
}

/* Python objects are made outside the lock: making one can run a finalizer that needs it. */
static PyObject *engine_fault(EngineObject *self, PyObject *unused) {
    (void)unused;
    if (self->birth_forks != forks)
        Py_RETURN_NONE;
    engine_lock(&self->engine);
    const Entry *fault = self->engine.matcher.fault;
    Ranks missing = self->engine.matcher.missing;
    engine_unlock(&self->engine);
    if (!fault)
        Py_RETURN_NONE;
    return Py_BuildValue("NN", entry_to_bytes(fault), ranks_to_list(missing));
}

static PyObject *engine_trouble(EngineObject *self, PyObject *unused) {
    (void)unused;
    engine_lock(&self->engine);
    Trouble trouble = self->engine.trouble;
    engine_unlock(&self->engine);
    if (!trouble.what)
        Py_RETURN_NONE;
    return Py_BuildValue("sL", trouble.what, (long long)trouble.code);
}

static PyObject *engine_departure(EngineObject *self, PyObject *argument) {
    size_t rank = PyLong_AsSize_t(argument);
    if (rank >= MAX_RANKS)
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    engine_lock(&self->engine);
    Entry *entry = entry_retain(self->engine.matcher.departures[rank]);
    engine_unlock(&self->engine);
    PyObject *bytes = entry_to_bytes(entry);
    entry_release(entry);
    return bytes;
}

static PyObject *engine_unfinished(EngineObject *self, PyObject *unused) {
    (void)unused;
    engine_lock(&self->engine);
    unsigned count = self->engine.unfinished + (self->engine.outbox != NULL);
    engine_unlock(&self->engine);
    return PyLong_FromUnsignedLong(count);
}

static PyObject *engine_set_heap(EngineObject *self, PyObject *args) {
    unsigned long long address, bytes;
    if (!PyArg_ParseTuple(args, "KK", &address, &bytes))
        return NULL;
    if (engine_is_usable(self) && !self->on_gpu)
        shm_set_heap(self->engine.backend, (char *)(uintptr_t)address, bytes);
    Py_RETURN_NONE;
}

static PyObject *engine_close(EngineObject *self, PyObject *unused) {
    (void)unused;
    if (engine_is_usable(self)) {
        self->closed = true;
        PyThreadState *state = PyEval_SaveThread();
        engine_stop(&self->engine);
        PyEval_RestoreThread(state);
        PyBuffer_Release(&self->segment);
    }
    Py_RETURN_NONE;
}

static void engine_dealloc(EngineObject *self) {
    if (self->ready && self->birth_forks == forks) {
        if (self->on_gpu) {
            launcher_halt((Launcher *)self->engine.backend);
            launcher_join((Launcher *)self->engine.backend);
        }
        engine_stop(&self->engine);
        engine_destroy(&self->engine);
    }
    if (self->segment.obj)
        PyBuffer_Release(&self->segment);
    free_object((PyObject *)self);
}

static PyMethodDef engine_methods[] = {METHOD("reap", engine_reap_all, METH_NOARGS),
                                       METHOD("announce", engine_announce_method, METH_VARARGS),
                                       METHOD("fault", engine_fault, METH_NOARGS),
                                       METHOD("trouble", engine_trouble, METH_NOARGS),
                                       METHOD("departure", engine_departure, METH_O),
                                       METHOD("unfinished", engine_unfinished, METH_NOARGS),
                                       METHOD("set_heap", engine_set_heap, METH_VARARGS),
                                       METHOD("close", engine_close, METH_NOARGS),
                                       METHOD("start_launcher", gpu_start, METH_VARARGS),
                                       METHOD("take_handle", gpu_take_handle, METH_O),
                                       METHOD("return_handle", gpu_return_handle, METH_NOARGS),
                                       METHOD("halt_launcher", gpu_halt, METH_NOARGS),
                                       METHOD("join_launcher", gpu_join, METH_NOARGS),
                                       METHOD("fail_launched", gpu_fail_rest, METH_NOARGS),
                                       METHOD("destroy_events", gpu_destroy_events, METH_NOARGS),
                                       METHOD("take_lacking", gpu_find_lacking, METH_NOARGS),
                                       METHOD("provide", gpu_provide, METH_VARARGS),
                                       METHOD("chain", gpu_chain, METH_VARARGS),
                                       {0}};

PyType_Spec engine_spec = {"aiocoll._native._core.Engine", sizeof(EngineObject), 0,
                           Py_TPFLAGS_DEFAULT,
                           (PyType_Slot[]){{Py_tp_new, PyType_GenericNew},
                                           {Py_tp_init, engine_init},
                                           {Py_tp_dealloc, engine_dealloc},
                                           {Py_tp_methods, engine_methods},
                                           {0}}};

static PyObject *scope_create(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    (void)keywords;
    PyObject *owner;
    const char *name;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(args, "O!y#", EngineType, &owner, &name, &length))
        return NULL;
    if (length != sizeof(ScopeName))
        return PyErr_Format(PyExc_ValueError, "a scope's name has %zu bytes", sizeof(ScopeName));
    ScopeObject *self = (ScopeObject *)PyType_GenericAlloc(type, 0);
    if (self) {
        memcpy(&self->scope.name, name, sizeof(ScopeName));
        self->owner = (EngineObject *)Py_NewRef(owner);
    }
    return (PyObject *)self;
}

static void scope_dealloc(ScopeObject *self) {
    Py_DECREF((PyObject *)self->owner);
    free_object((PyObject *)self);
}

PyType_Spec scope_spec = {
    "aiocoll._native._core.Scope", sizeof(ScopeObject), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_new, scope_create}, {Py_tp_dealloc, scope_dealloc}, {0}}};
