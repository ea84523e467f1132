"""Saves the tests the twentieth of their time that goes to noting each traced op's Python stack.

TensorFlow shows that stack only in the text of an op's error, which no test reads.
"""

import functools

from tensorflow.python.framework import ops


def leave_out():
    ops._create_c_op = functools.partial(ops._create_c_op, extract_traceback=False)
