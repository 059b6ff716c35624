"""The arithmetic that a search space file may use. It is parsed and walked, never handed to `eval`."""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from search_spaces.work import Value

MAX_LENGTH = 1000
_LIMIT = 1 << 63

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: lambda a, b: _number(a) * _number(b),
    ast.FloorDiv: operator.floordiv,
    ast.Mod: lambda a, b: _number(a) % _number(b),
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    "ceil_div": lambda a, b: -(-a // b),
    "round_up": lambda a, b: -(-a // b) * b,
}
_CONSTANTS = {"true": True, "false": False}


class ExpressionError(ValueError):
    """The message says what is wrong and what is allowed."""


def evaluate(expression: Value, names: Mapping[str, Value]) -> Value:
    """A number or a boolean stands for itself; a string is an expression over `names`."""
    if not isinstance(expression, str):
        return expression
    try:
        return _value(_parse(expression), {**_CONSTANTS, **names})
    except (ArithmeticError, TypeError, RecursionError) as error:
        raise ExpressionError(f"{expression!r} cannot be worked out ({error})") from None


@cache
def _parse(expression: str) -> ast.expr:
    if len(expression) > MAX_LENGTH:
        raise ExpressionError(f"the expression is over {MAX_LENGTH} characters")
    try:
        return ast.parse(" ".join(expression.split()), mode="eval").body
    except (SyntaxError, ValueError, MemoryError):
        raise ExpressionError(f"{expression!r} is not an expression") from None


def _value(node: ast.expr, names: Mapping[str, Value]) -> Value:
    result: Value
    match node:
        case ast.Constant(value=bool() | int() | str() as constant):
            result = constant
        case ast.Name(id=name):
            if name not in names:
                raise ExpressionError(f"{name!r} is unknown; the names here are {', '.join(names)}")
            result = names[name]
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            result = _OPERATORS[type(op)](_value(left, names), _value(right, names))
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            result = _OPERATORS[type(op)](_value(operand, names))
        case ast.BoolOp(op=op, values=values):
            result = (all if isinstance(op, ast.And) else any)(_value(each, names) for each in values)
        case ast.Compare(left=left, ops=ops, comparators=others) if all(type(op) in _OPERATORS for op in ops):
            sides = [_value(each, names) for each in (left, *others)]
            result = all(_OPERATORS[type(op)](a, b) for op, a, b in zip(ops, sides, sides[1:], strict=False))
        case ast.IfExp(test=test, body=body, orelse=otherwise):
            result = _value(body if _value(test, names) else otherwise, names)
        case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
            result = _FUNCTIONS[name](*(_number(_value(each, names)) for each in arguments))
        case _:
            allowed = f"+ - * // %, comparisons, and, or, not, if-else, {', '.join(_FUNCTIONS)}"
            raise ExpressionError(f"{ast.unparse(node)!r} is not allowed; use whole numbers, {allowed}")
    if isinstance(result, int) and abs(result) >= _LIMIT:
        raise OverflowError("it needs more than 64 bits")
    return result


def _number(value: Value) -> int:
    if isinstance(value, str):
        raise TypeError(f"{value!r} is not a number")
    return value
