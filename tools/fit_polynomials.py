"""Fits the polynomials of src/ptx/math*.cpp and writes src/ptx/math_tables.hpp. Needs mpmath.

Each fit minimises the largest weighted error by reweighted least squares. Its coefficients are then rounded one at a
time, lowest first, so that the later ones make up for the rounding of the earlier.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mpmath as mp

mp.mp.dps = 90
Real = Any
SAMPLES = 160
ROUNDS = 14


@dataclass
class Fit:
    name: str
    meaning: str
    interval: tuple[float, float]
    terms: tuple[int, int]  # for f32 and f64; zero where the type has no use for it
    function: Callable[[Real], Real]
    weight: Callable[[Real], Real]  # how much an error of the polynomial matters


def odd(name: str, function: Callable[[Real], Real], limit: float, terms: tuple[int, int]) -> Fit:
    return Fit(
        name,
        f"{name.lower()}(x) = x + x^3 P(x^2) for |x| <= {limit}",
        (0, limit**2),
        terms,
        lambda s: (function(mp.sqrt(s)) / mp.sqrt(s) - 1) / s,
        lambda s: s * mp.sqrt(s) / function(mp.sqrt(s)),
    )


def normal_tail(x: Real) -> Real:
    return mp.erfc(x / mp.sqrt(2)) / 2


FITS = [
    Fit(
        "Expm1",
        "exp(x) = 1 + x + x^2 P(x) for |x| <= 0.35",
        (-0.35, 0.35),
        (6, 11),
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: abs(x),
    ),
    Fit(
        "Log",
        "2 atanh(x / 2) = x + x^3 / 12 + x^5 P(x^2) for |x| <= 0.344",
        (0, 0.344**2),
        (3, 7),
        lambda s: (2 * mp.atanh(mp.sqrt(s) / 2) / mp.sqrt(s) - 1 - s / 12) / s**2,
        lambda s: s**2,
    ),
    odd("Sin", mp.sin, 0.8, (3, 6)),
    Fit(
        "Cos",
        "cos(x) = 1 + x^2 P(x^2) for |x| <= 0.8",
        (0, 0.64),
        (4, 7),
        lambda s: (mp.cos(mp.sqrt(s)) - 1) / s,
        lambda s: s,
    ),
    odd("Asin", mp.asin, 0.5, (5, 12)),
    odd("Atan", mp.atan, 1, (8, 20)),
    odd("Sinh", mp.sinh, 1, (4, 7)),
    odd("Tanh", mp.tanh, 0.625, (5, 12)),
    Fit(
        "Erf",
        "erf(x) = x + x P(x^2) for |x| <= 1",
        (0, 1),
        (7, 12),
        lambda s: mp.erf(mp.sqrt(s)) / mp.sqrt(s) - 1,
        lambda s: 1,
    ),
    Fit(
        "ErfcLog2",
        "erfc(1 + x) = 2^P(x) for 0 <= x <= 3",
        (0, 3),
        (7, 0),
        lambda x: mp.log(mp.erfc(1 + x), 2),
        lambda x: mp.erfc(1 + x) + 1e-7,
    ),
    Fit(
        "ErfcLog",
        "erfc(1 + x) = exp(P(x)) for 0 <= x <= 5",
        (0, 5),
        (0, 18),
        lambda x: mp.log(mp.erfc(1 + x)),
        lambda x: mp.erfc(1 + x) + 1e-15,
    ),
    Fit(
        "NormalTail",
        "erfc(x / sqrt(2)) / 2 = 2^(P(x) - x^2 / (2 ln 2)) for 0 <= x <= 6",
        (0, 6),
        (9, 0),
        lambda x: mp.log(normal_tail(x), 2) + x**2 / (2 * mp.ln2),
        lambda x: normal_tail(x) + 1e-4,
    ),
    Fit(
        "HalfErf",
        "erf(x) = tanh(x P(x^2)) for |x| <= 4",
        (0, 16),
        (3, 0),
        lambda s: mp.atanh(mp.erf(mp.sqrt(s))) / mp.sqrt(s),
        lambda s: mp.sqrt(s) * (1 - mp.erf(mp.sqrt(s)) ** 2) / mp.erf(mp.sqrt(s)),
    ),
    Fit(
        "HalfGelu",
        "erf(x / sqrt(2)) = tanh(x P(x^2)) for |x| <= 6, weighted as in GELU",
        (0, 36),
        (3, 0),
        lambda s: mp.atanh(mp.erf(mp.sqrt(s / 2))) / mp.sqrt(s),
        lambda s: s / 2 * (1 - mp.erf(mp.sqrt(s / 2)) ** 2),
    ),
]


def rounded(x: Real, bits: int) -> Real:
    with mp.workprec(bits):
        return +x


def solve(fit: Fit, terms: int, bits: int) -> tuple[list[Real], Real]:
    """The coefficients, lowest first, and the largest weighted error."""
    low, high = map(mp.mpf, fit.interval)
    points = [low + (high - low) * (1 - mp.cospi((i + mp.mpf(0.5)) / SAMPLES)) / 2 for i in range(SAMPLES)]
    weights = [fit.weight(x) for x in points]
    targets = [fit.function(x) * w for x, w in zip(points, weights, strict=True)]
    rows = [[w * x**n for n in range(terms)] for x, w in zip(points, weights, strict=True)]
    columns = list(zip(*rows, strict=True))
    emphasis = [mp.mpf(1)] * SAMPLES

    def errors(coefficients: list[Real]) -> list[Real]:
        return [abs(mp.fdot(row, coefficients) - target) for row, target in zip(rows, targets, strict=True)]

    for _ in range(ROUNDS):
        stressed = [[e * v for e, v in zip(emphasis, column, strict=True)] for column in columns]
        gram = mp.matrix([[mp.fdot(a, b) for b in columns] for a in stressed])
        right = mp.matrix([mp.fdot(a, targets) for a in stressed])
        emphasis = [e * error for e, error in zip(emphasis, errors(list(mp.lu_solve(gram, right))), strict=True)]
        largest = max(emphasis)
        emphasis = [e / largest + 1e-12 for e in emphasis]

    fixed: list[Real] = []
    for n in range(terms):
        fixed.append(rounded(mp.lu_solve(gram[n:, n:], right[n:, 0])[0], bits))
        right -= gram[:, n] * fixed[n]
    return fixed, max(errors(fixed))


def array(name: str, element: str, items: list[str]) -> str:
    return f"inline constexpr {element} k{name}[] = {{{', '.join(items)}}};"


def parts(x: Real, bits: int, count: int) -> list[str]:
    first = rounded(x, bits)
    return [repr(float(first)), *parts(x - first, bits, count - 1)] if count else []


def main() -> None:
    lines = ["#pragma once", "", "#include <cstdint>", ""]
    lines += [
        "// Written by tools/fit_polynomials.py. Coefficients come lowest first.",
        "namespace kiln::ptx::tables {",
    ]
    formats = (("32", 24), ("64", 53))
    for fit in FITS:
        lines += ["", f"// {fit.meaning}"]
        for (suffix, bits), terms in zip(formats, fit.terms, strict=True):
            if terms:
                coefficients, error = solve(fit, terms, bits)
                print(f"{fit.name}{suffix}: error 2^{float(mp.log(error, 2)):.1f}")
                lines.append(array(fit.name + suffix, "double", [repr(float(c)) for c in coefficients]))
    lines += ["", "// Constants as sums of floats."]
    for name, value, count in (("Ln2", mp.ln2, 2), ("Twelfth", mp.mpf(1) / 12, 2), ("HalfPi", mp.pi / 2, 3)):
        lines += [array(f"{name}Parts{suffix}", "double", parts(+value, bits, count)) for suffix, bits in formats]
    with mp.workprec(1400):
        words = [f"0x{int(mp.ldexp(2 / mp.pi, 64 * (n + 1))) % 2**64:016x}" for n in range(19)]
    lines += ["", "// The bits of 2 / pi after the point.", array("TwoOverPi", "uint64_t", words)]
    lines += ["", "}  // namespace kiln::ptx::tables", ""]
    (Path(__file__).parents[1] / "src/ptx/math_tables.hpp").write_text("\n".join(lines))


if __name__ == "__main__":
    main()
