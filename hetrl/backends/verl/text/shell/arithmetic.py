"""The whole-number arithmetic of `$(( ))`."""

import ast
import operator
import re
from collections.abc import Callable

_NUMBERS_ONLY = re.compile(r"[\d\s()+*/%<>=!&|^-]{1,500}", re.ASCII)
_CHOICE = re.compile(r"([^?]+)\?([^?:]+):(.+)", re.S)
_LARGEST = 2**63


def _quotient(dividend: int, divisor: int) -> int:
    """Rounded towards zero, as in C."""
    return abs(dividend) // abs(divisor) * (1 if (dividend < 0) == (divisor < 0) else -1)


_OPERATORS: dict[type[ast.AST], Callable[..., int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _quotient,
    ast.Mod: lambda a, b: a - b * _quotient(a, b),
    ast.Pow: lambda a, b: int(a ** min(b, 64)),
    ast.LShift: lambda a, b: a << min(b, 64),
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def calculate(expression: str) -> int | None:
    """None for what is not plain arithmetic on numbers."""
    if choice := _CHOICE.fullmatch(expression):
        condition = calculate(choice[1])
        return None if condition is None else calculate(choice[2] if condition else choice[3])
    if not _NUMBERS_ONLY.fullmatch(expression) or re.search(r"[\d)]\s*\(", expression):
        return None
    python = " ".join(expression.replace("&&", " and ").replace("||", " or ").split())
    try:
        return _value(ast.parse(python, mode="eval").body)
    except (SyntaxError, ArithmeticError, KeyError, ValueError):
        return None


def _value(node: ast.expr) -> int:
    match node:
        case ast.Constant(int(value)):
            pass
        case ast.UnaryOp(sign, operand):
            value = _OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            value = _OPERATORS[type(sign)](_value(left), _value(right))
        case ast.BoolOp(sign, operands):
            value = (all if isinstance(sign, ast.And) else any)(map(_value, operands))
        case _:
            raise ValueError(node)
    if abs(value) >= _LARGEST:
        raise OverflowError(value)
    return int(value)
