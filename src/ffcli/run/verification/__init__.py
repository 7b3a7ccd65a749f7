"""The parts of `verify`: which runs to make, and what to conclude from them."""
