/* Engine's methods for the NCCL backend. Each drops the GIL around CUDA calls and waits: a host
 * function written in Python may need it while the driver holds its own lock. */
#include "objects.h"

#include "../nccl/launcher.h"

static const char *const function_names[] = {
#define X(name, ...) #name,
    GPU_FUNCTIONS(X)
#undef X
        "nvtxRangePushA",
    "nvtxRangePop"};

enum { FUNCTION_COUNT = sizeof function_names / sizeof *function_names };
_Static_assert(sizeof(Gpu) == FUNCTION_COUNT * sizeof(void *), "Gpu is a table of addresses");

static Launcher *launcher_of(EngineObject *self) { return (Launcher *)self->engine.backend; }

static bool raise_if(CudaFailure failure) {
    PyObject *details = failure.call ? Py_BuildValue("si", failure.call, failure.code) : NULL;
    if (details)
        PyErr_SetObject(CudaCallFailed, details);
    Py_XDECREF(details);
    return failure.call;
}

PyObject *gpu_function_names(void) {
    PyObject *names = PyTuple_New(FUNCTION_COUNT);
    for (int i = 0; names && i < FUNCTION_COUNT; i++) {
        PyObject *name = PyUnicode_FromString(function_names[i]);
        if (!name || PyTuple_SetItem(names, i, name) < 0)
            Py_CLEAR(names);
    }
    return names;
}

PyObject *gpu_device_of(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    (void)module;
    if (!expect_arguments("device_of", count, 2))
        return NULL;
    int (*ask)(void *, int, char *) = PyLong_AsVoidPtr(args[0]);
    char *pointer = PyErr_Occurred() ? NULL : PyLong_AsVoidPtr(args[1]);
    if (PyErr_Occurred())
        return NULL;
    int status, device = 0;
    WITHOUT_GIL(status = ask(&device, GPU_POINTER_DEVICE_ORDINAL, pointer));
    return Py_BuildValue("ii", status, device);
}

PyObject *gpu_start(EngineObject *self, PyObject *args) {
    PyObject *addresses, *stall_timeout;
    unsigned long long context, stream, comm, bounce, token;
    if (!PyArg_ParseTuple(args, "O!KKKKKO", &PyList_Type, &addresses, &context, &stream, &comm,
                          &bounce, &token, &stall_timeout))
        return NULL;
    LauncherOptions options = {(void *)context, (void *)stream, (char *)bounce, (char *)token, 0};
    void *table[FUNCTION_COUNT];
    for (int i = 0; i < FUNCTION_COUNT && !PyErr_Occurred(); i++) {
        PyObject *address = PyList_GetItem(addresses, i);
        table[i] = address ? PyLong_AsVoidPtr(address) : NULL;
    }
    if (PyErr_Occurred() || !seconds_to_ns(stall_timeout, &options.stall_timeout))
        return NULL;
    self->engine.gpu_comm = (void *)comm;
    Gpu gpu;
    memcpy(&gpu, table, sizeof gpu);
    errno = launcher_start(launcher_of(self), &gpu, &options);
    return errno ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

bool mark_streams(EngineObject *self, Op *op, PyObject *streams) {
    void *handles[MAX_READY_EVENTS];
    Py_ssize_t count = PyTuple_Size(streams);
    if (count + op->gpu.ready_count > MAX_READY_EVENTS)
        PyErr_SetString(PyExc_ValueError, "too many streams for one operation");
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++)
        handles[i] = PyLong_AsVoidPtr(PyTuple_GetItem(streams, i));
    if (PyErr_Occurred())
        return false;
    CudaFailure failure;
    WITHOUT_GIL(failure = launcher_mark(launcher_of(self), op, handles, (int)count));
    return !raise_if(failure);
}

PyObject *gpu_take_handle(EngineObject *self, PyObject *patience) {
    uint64_t ns;
    bool taken;
    if (!seconds_to_ns(patience, &ns))
        return NULL;
    WITHOUT_GIL(taken = launcher_take_handle(launcher_of(self), ns));
    return PyBool_FromLong(taken);
}

PyObject *gpu_return_handle(EngineObject *self, PyObject *unused) {
    (void)unused;
    launcher_return_handle(launcher_of(self));
    Py_RETURN_NONE;
}

PyObject *gpu_halt(EngineObject *self, PyObject *unused) {
    (void)unused;
    launcher_halt(launcher_of(self));
    Py_RETURN_NONE;
}

PyObject *gpu_join(EngineObject *self, PyObject *unused) {
    (void)unused;
    WITHOUT_GIL(launcher_join(launcher_of(self)));
    Py_RETURN_NONE;
}

PyObject *gpu_fail_rest(EngineObject *self, PyObject *unused) {
    (void)unused;
    WITHOUT_GIL(launcher_fail_rest(launcher_of(self)));
    Py_RETURN_NONE;
}

PyObject *gpu_destroy_events(EngineObject *self, PyObject *unused) {
    (void)unused;
    CudaFailure failure;
    WITHOUT_GIL(failure = events_destroy(launcher_of(self)));
    return raise_if(failure) ? NULL : Py_NewRef(Py_None);
}

PyObject *gpu_find_lacking(EngineObject *self, PyObject *unused) {
    (void)unused;
    Op *op = launcher_find_lacking(launcher_of(self));
    return Py_NewRef(op ? (PyObject *)ticket_of(op) : Py_None);
}

PyObject *gpu_provide(EngineObject *self, PyObject *args) {
    TicketObject *ticket;
    unsigned long long address;
    PyObject *streams;
    if (!PyArg_ParseTuple(args, "O!KO!", TicketType, &ticket, &address, &PyTuple_Type, &streams) ||
        !mark_streams(self, &ticket->op, streams))
        return NULL;
    launcher_provide(&ticket->op, (char *)address);
    Py_RETURN_NONE;
}

PyObject *gpu_chain(EngineObject *self, PyObject *args) {
    TicketObject *ticket;
    unsigned long long stream;
    if (!PyArg_ParseTuple(args, "O!K", TicketType, &ticket, &stream))
        return NULL;
    CudaFailure failure = {0};
    if (engine_is_usable(self))
        WITHOUT_GIL(failure = launcher_chain(launcher_of(self), &ticket->op, (void *)stream));
    return raise_if(failure) ? NULL : Py_NewRef(Py_None);
}
