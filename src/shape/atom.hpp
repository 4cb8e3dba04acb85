#pragma once

#include <functional>
#include <utility>

#include "shape/dim.hpp"

// Pieces of the polynomial form, for code that analyses Dims.
namespace kiln {

// Makes the atom as it is, without simplifying it.
Dim make_atom(AtomKind kind, int id, std::vector<Dim> operands, Range range);
// The atom's operation on other operands, simplified.
Dim with_operands(const Atom& atom, std::vector<Dim> operands);
// Replaces each atom for which `rule` gives something, from the outside in.
Dim replace_atoms(const Dim& dim, const std::function<std::optional<Dim>(const AtomPtr&)>& rule);

// A Dim as a sum of coefficient * varying, where `varying` is a product of atoms that use `axes`.
struct Component {
  Dim varying;
  Dim coefficient;
};
struct Decomposition {
  Dim invariant;
  std::vector<Component> components;
};
Decomposition decompose(const Dim& dim, uint64_t axes = ~uint64_t{0});

// Polynomial division: a == quotient * b + remainder.
struct Division {
  Dim quotient;
  Dim remainder;
};
Division divide_polynomials(const Dim& a, const Dim& b);

}  // namespace kiln
