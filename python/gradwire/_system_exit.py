"""Finds the SystemExit that ends the interpreter, which Python does not tell exit handlers.

Replacing `sys.exit` would miss `raise SystemExit` and every reference taken earlier, as in
`sys.exit(main())`, and tracing would slow the whole script. But to get its exit status the
interpreter reads the exception's `code`, when no Python function is running any more. So this
module watches that attribute. Neither the attribute nor `sys.exit` changes its meaning.
"""

import ctypes
import functools
import gc
import sys
import types
from typing import Any, NoReturn

_uncaught: list[SystemExit] = []


def uncaught() -> SystemExit | None:
    """The SystemExit that is ending the interpreter, if `watch` was called before it was raised."""
    return _uncaught[-1] if _uncaught else None


@functools.cache
def watch() -> None:
    # A built-in type shows only a read-only view of its attributes.
    attributes = gc.get_referents(vars(SystemExit))[0]
    plain = attributes["code"]

    def read(error: SystemExit) -> Any:
        code = plain.__get__(error)
        if sys._getframe().f_back is None:
            # A copy, since the traceback would keep the script's files open and unflushed.
            _uncaught.append(SystemExit(code))
        return code

    attributes["code"] = property(read, plain.__set__, plain.__delete__, plain.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    if sys.version_info < (3, 12):
        _make_sys_exit_raise_an_instance()


def _make_sys_exit_raise_an_instance() -> None:
    """Before Python 3.12, `sys.exit` makes an exception object only if a handler needs one.

    This changes the function in place, so that references to it follow. The two structures are
    those of CPython's methodobject.h, which no longer changes in these versions.
    """

    class PyMethodDef(ctypes.Structure):
        _fields_ = (
            ("ml_name", ctypes.c_char_p),
            ("ml_meth", ctypes.c_void_p),
            ("ml_flags", ctypes.c_int),
            ("ml_doc", ctypes.c_char_p),
        )

    class PyCFunctionObject(ctypes.Structure):
        _fields_ = (
            ("ob_base", ctypes.c_byte * object.__basicsize__),
            ("m_ml", ctypes.POINTER(PyMethodDef)),
            ("m_self", ctypes.py_object),
            ("m_module", ctypes.c_void_p),
            ("m_weakreflist", ctypes.c_void_p),
            ("vectorcall", ctypes.c_void_p),
        )

    # A module, because pickle finds a built-in function by name only if its `m_self` is one.
    class Exit(types.ModuleType):
        def __call__(self, status: object = None, /) -> NoReturn:
            raise status if isinstance(status, SystemExit) else SystemExit(status)

    # `sys.exit` itself may be some library's wrapper by now.
    builtin = next(
        referrer
        for referrer in [sys.exit, *gc.get_referrers(sys)]
        if isinstance(referrer, types.BuiltinFunctionType) and referrer.__name__ == "exit"
    )
    function, target = PyCFunctionObject.from_address(id(builtin)), Exit("sys")
    call, meth_varargs = ctypes.cast(ctypes.pythonapi.PyObject_CallObject, ctypes.c_void_p), 1
    definition = PyMethodDef(b"exit", call, meth_varargs, function.m_ml.contents.ml_doc)
    for immortal in (definition, target):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(immortal))
    function.m_ml, function.m_self, function.vectorcall = ctypes.pointer(definition), target, None
