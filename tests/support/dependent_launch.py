"""Holds any kernel in Triton's interpreter to the rule of programmatic dependent launch."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

from tests.support.inline_ptx import inline_ptx

_ACCESSES = ("create_masked_load", "create_masked_store", "create_atomic_rmw", "create_atomic_cas")


@contextmanager
def checked_waits():
    """Raises if a program of a launch with `launch_pdl=True` touches memory, or ends, before its wait.

    Yields a list that gets (kernel name, whether it was dependent) for each launch. On a GPU it checks nothing.
    """
    launches, program = [], SimpleNamespace(must_wait=False)
    launch = GridExecutor.__call__

    def checked_launch(executor, *arguments, **options):
        name, dependent = executor.fn.__name__, bool(options.get("launch_pdl"))
        launches.append((name, dependent))
        start_program = InterpreterBuilder.set_grid_idx

        def next_program(builder, *index):
            assert not program.must_wait, f"{name} ends before its wait"
            program.must_wait = dependent
            start_program(builder, *index)

        program.must_wait = False
        with patch.object(InterpreterBuilder, "set_grid_idx", next_program):
            launch(executor, *arguments, **options)
        assert not program.must_wait, f"{name} ends before its wait"

    def guarded(access):
        def run(*arguments):
            assert not program.must_wait, f"{launches[-1][0]} touches memory before its wait"
            return access(*arguments)

        return run

    with ExitStack() as stack:
        stack.enter_context(inline_ptx(on_wait=lambda: setattr(program, "must_wait", False)))
        stack.enter_context(patch.object(GridExecutor, "__call__", checked_launch))
        for name in _ACCESSES:
            stack.enter_context(
                patch.object(InterpreterBuilder, name, guarded(getattr(InterpreterBuilder, name)))
            )
        yield launches
