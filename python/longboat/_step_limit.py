"""Finds `if state.step >= limit: break` after the commit in a script's loop.

A restart goes on after that test, so it has to be made for the script. It is read from the source,
which has today's limit."""

from __future__ import annotations

import ast
import linecache
from types import FrameType
from typing import Any, Iterator

from longboat._state_native import InvalidState

_PURE_FUNCTIONS = ("len", "int", "min", "max")


def _loop_at(frame: FrameType) -> ast.For | None:
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except (SyntaxError, ValueError):
        return None
    loops = (each for each in ast.walk(tree) if isinstance(each, ast.For))
    return next((x for x in loops if x.lineno <= frame.f_lineno <= (x.iter.end_lineno or 0)), None)


def _after_commit(block: list[ast.stmt]) -> Iterator[ast.stmt]:
    for index, statement in reversed(list(enumerate(block))):
        if any(getattr(each, "attr", None) == "commit" for each in ast.walk(statement)):
            if isinstance(statement, (ast.If, ast.With, ast.Try)):
                yield from _after_commit(statement.body)
            yield from block[index + 1 :]
            return


def _operands(test: ast.expr, operator: type) -> list[ast.expr]:
    return test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, operator) else [test]


def _names(node: ast.AST, context: type = ast.Load) -> set[str]:
    return {x.id for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, context)}


def _holds(test: ast.expr, assigned: set[str], scope: dict[str, Any], step: int) -> bool:
    """False unless the test depends only on the step and on what the loop does not change."""

    def value(node: ast.expr) -> Any:
        return eval(compile(ast.Expression(node), "<loop>", "eval"), scope)

    def is_step(node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return node.id in assigned
        return isinstance(node, ast.Attribute) and node.attr == "step" and value(node) == step

    calls = (each.func for each in ast.walk(test) if isinstance(each, ast.Call))
    if any(getattr(each, "id", None) not in _PURE_FUNCTIONS for each in calls):
        return False
    # A variable that the loop assigns has its first value, unless it counts on from state.step.
    if any(type(scope.get(x)) is not int or scope[x] != step for x in _names(test) & assigned):
        return False
    try:
        return any(
            isinstance(part, ast.Compare)
            and _names(part) == _names(test)
            and any(map(is_step, ast.walk(part)))
            for part in _operands(test, ast.And)
        ) and bool(value(test))
    except Exception:  # the script will meet it, if it comes that far
        return False


def breaks_at(frame: FrameType, step: int) -> bool:
    """Whether the `for` statement that the frame is in ends after its commit of this step."""
    if not (loop := _loop_at(frame)):
        return False
    scope, assigned = {**frame.f_globals, **frame.f_locals}, _names(loop, ast.Store)
    # The last statement also follows a commit that is made in a function.
    for each in (*_after_commit(loop.body), loop.body[-1]):
        if not isinstance(each, ast.If) or not isinstance(each.body[-1], (ast.Break, ast.Return)):
            continue
        if not any(_holds(x, assigned, scope, step) for x in _operands(each.test, ast.Or)):
            continue
        if isinstance(each.body[-1], ast.Break) and not (loop.orelse or _names(each, ast.Store)):
            return True
        raise InvalidState(
            f"training had ended at step {step}, at line {each.lineno} of "
            f"{frame.f_code.co_filename}, and a restart cannot leave the loop in that way; give "
            "batches() `max_steps=`, or make that test before the step"
        )
    return False
