/* The short way for a call that repeats one which Python has checked: the same kind and arguments,
 * on contiguous NumPy arrays of the same dtypes and shapes. Anything else is left to Python. */
#include "objects.h"

#define MOST_AXES 4
#define SETS 128
#define WAYS 2

/* The start of NumPy's PyArrayObject. Its macros read these, so they are part of its ABI. */
typedef struct {
    PyObject_HEAD char *data;
    int ndim;
    Py_ssize_t *shape, *strides;
    PyObject *base, *dtype;
    int flags;
} NumpyArray;

enum { NUMPY_CONTIGUOUS = 0x1, NUMPY_WRITABLE = 0x400 };

/* Objects are compared by identity, and held so that their addresses stay theirs. */
typedef struct {
    PyObject *terms[3]; /* the kind, and two more arguments such as op and root */
    struct {
        PyObject *dtype; /* NULL for None */
        Py_ssize_t ndim, shape[MOST_AXES];
    } arrays[2]; /* x and out */
} Key;

/* Which of x, out and a new array is meant. */
enum { ROLE_X, ROLE_OUT, ROLE_NEW, ROLE_NONE };

struct Shortcut {
    Key key;
    PyObject *record, *type, *make_result;
    int input, output, value;
    uint64_t input_bytes, output_bytes;
};

static PyObject *array_type, *scope_name, *value_name, *arrays_name;

bool shortcuts_setup(void) {
    PyObject *numpy = PyImport_ImportModule("numpy");
    array_type = numpy ? PyObject_GetAttrString(numpy, "ndarray") : NULL;
    Py_XDECREF(numpy);
    return array_type && (scope_name = PyUnicode_InternFromString("_scope")) &&
           (value_name = PyUnicode_InternFromString("_value")) &&
           (arrays_name = PyUnicode_InternFromString("_arrays"));
}

/* `args` are the three terms, x and out. Returns the set to look in, or -1 if they are not plain.
 */
static int read_key(PyObject *const *args, Key *key) {
    *key = (Key){.terms = {args[0], args[1], args[2]}};
    uint64_t hash = (uintptr_t)args[0] + 3 * (uintptr_t)args[1] + 5 * (uintptr_t)args[2];
    for (int i = 0; i < 2; i++) {
        const NumpyArray *array = (NumpyArray *)args[3 + i];
        if (args[3 + i] == Py_None)
            continue;
        if ((PyObject *)Py_TYPE(args[3 + i]) != array_type || array->ndim > MOST_AXES ||
            !(array->flags & NUMPY_CONTIGUOUS))
            return -1;
        key->arrays[i].dtype = array->dtype;
        key->arrays[i].ndim = array->ndim;
        hash = hash * 31 + (uintptr_t)array->dtype;
        for (int axis = 0; axis < array->ndim; axis++)
            hash = hash * 31 + (uint64_t)(key->arrays[i].shape[axis] = array->shape[axis]);
    }
    return (int)(hash * 0x9E3779B97F4A7C15ull >> 32) & (SETS - 1);
}

static void each_object(const Shortcut *shortcut, void (*visit)(PyObject *)) {
    const Key *key = &shortcut->key;
    PyObject *objects[] = {key->terms[0],        key->terms[1],        key->terms[2],
                           key->arrays[0].dtype, key->arrays[1].dtype, shortcut->record,
                           shortcut->type,       shortcut->make_result};
    for (size_t i = 0; i < sizeof objects / sizeof *objects; i++)
        visit(objects[i]);
}

PyObject *shortcuts_forget(EngineObject *self, PyObject *unused) {
    (void)unused;
    Shortcut *shortcuts = self->shortcuts;
    self->shortcuts = NULL;
    for (size_t i = 0; shortcuts && i < SETS * WAYS; i++)
        each_object(&shortcuts[i], Py_DecRef);
    free(shortcuts);
    Py_RETURN_NONE;
}

PyObject *shortcuts_remember(EngineObject *self, PyObject *args) {
    PyObject *call[5];
    Shortcut shortcut;
    unsigned long long input_bytes, output_bytes;
    if (!PyArg_ParseTuple(args, "(OOOOO)SOO(iii)KK", &call[0], &call[1], &call[2], &call[3],
                          &call[4], &shortcut.record, &shortcut.type, &shortcut.make_result,
                          &shortcut.input, &shortcut.output, &shortcut.value, &input_bytes,
                          &output_bytes))
        return NULL;
    int set = read_key(call, &shortcut.key);
    if (set < 0)
        Py_RETURN_NONE;
    shortcut.input_bytes = input_bytes;
    shortcut.output_bytes = output_bytes;
    if (!self->shortcuts)
        self->shortcuts = allocate_zeroed(SETS * WAYS * sizeof shortcut);
    Shortcut *ways = &self->shortcuts[set * WAYS], evicted = ways[WAYS - 1];
    if (memcmp(&ways[0].key, &shortcut.key, sizeof(Key)) == 0)
        Py_RETURN_NONE;
    memmove(ways + 1, ways, (WAYS - 1) * sizeof shortcut);
    ways[0] = shortcut;
    each_object(&shortcut, Py_IncRef);
    each_object(&evicted, Py_DecRef);
    Py_RETURN_NONE;
}

static const Shortcut *find(const EngineObject *owner, PyObject *const *args) {
    Key key;
    int set = owner->shortcuts ? read_key(args, &key) : -1;
    for (int way = 0; set >= 0 && way < WAYS; way++)
        if (memcmp(&owner->shortcuts[set * WAYS + way].key, &key, sizeof key) == 0)
            return &owner->shortcuts[set * WAYS + way];
    return NULL;
}

static bool set_views(Op *op, const Shortcut *shortcut, PyObject *const *arrays) {
    if (shortcut->input != ROLE_NONE)
        op->input = (View){.base = ((NumpyArray *)arrays[shortcut->input])->data,
                           .bytes = shortcut->input_bytes};
    if (shortcut->output == ROLE_NONE)
        return true;
    const NumpyArray *output = (NumpyArray *)arrays[shortcut->output];
    op->output = (View){.base = output->data, .bytes = shortcut->output_bytes};
    op->has_output = true;
    bool apart = op->input.base + op->input.bytes <= op->output.base ||
                 op->output.base + op->output.bytes <= op->input.base;
    return output->flags & NUMPY_WRITABLE && (apart || shortcut->input == shortcut->output);
}

/* Takes the Python scope and a key's five objects. Returns the submitted ticket, or None. */
PyObject *shortcuts_take(ScopeObject *self, PyObject *const *args, Py_ssize_t count) {
    if (!expect_arguments("shortcut", count, 6))
        return NULL;
    const Shortcut *found = find(self->owner, args + 1);
    if (!found)
        Py_RETURN_NONE;
    /* Allocating can run any Python code, which may replace the table's entry. */
    Shortcut shortcut = *found;
    PyObject *record = Py_NewRef(shortcut.record), *type = Py_NewRef(shortcut.type);
    PyObject *make = Py_NewRef(shortcut.make_result);
    PyObject *made = shortcut.output == ROLE_NEW ? PyObject_CallNoArgs(make) : Py_NewRef(Py_None);
    PyObject *arrays[] = {args[4], args[5], made, Py_None};
    PyObject *work = made ? PyType_GenericAlloc((PyTypeObject *)type, 0) : NULL;
    TicketObject *ticket = (TicketObject *)work;
    bool submitted = false;
    if (work && set_views(&ticket->op, &shortcut, arrays) &&
        PyObject_SetAttr(work, scope_name, args[0]) == 0 &&
        PyObject_SetAttr(work, value_name, arrays[shortcut.value]) == 0 &&
        (shortcut.input == shortcut.value || PyObject_SetAttr(work, arrays_name, args[4]) == 0)) {
        ticket_set_call(ticket, self, record, self->timeout);
        submitted = ticket_submit_alone(ticket);
    }
    Py_DECREF(record);
    Py_DECREF(type);
    Py_DECREF(make);
    Py_XDECREF(made);
    if (submitted)
        return work;
    Py_XDECREF(work);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}
