"""The elementwise functions that few models use: more trigonometry, and logarithms that are exact near zero."""

from ffcli.lazy import np
from ffcli.ops.pointwise import Pointwise, row

row(Pointwise, "tan", "The tangent.", lambda x: np.tan(x), lambda x: x.tan(), saves="output")
row(Pointwise, "asin", "The inverse sine.", lambda x: np.arcsin(x), lambda x: x.asin())
row(Pointwise, "acos", "The inverse cosine.", lambda x: np.arccos(x), lambda x: x.acos())
row(Pointwise, "atan", "The inverse tangent.", lambda x: np.arctan(x), lambda x: x.atan())
row(Pointwise, "log1p", "log(1 + x)", lambda x: np.log1p(x), lambda x: x.log1p())
row(Pointwise, "expm1", "exp(x) - 1", lambda x: np.expm1(x), lambda x: x.expm1(), saves="output")
