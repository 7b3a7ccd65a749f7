"""The operators of `ai.onnx.ml`, which scikit-learn, XGBoost and LightGBM models are converted to.

Most take `[samples, features]`, or `[features]` for one sample.
"""

from __future__ import annotations

from ffcli.ir.dim import Dim, product
from ffcli.ir.factors import Factors, aligned
from ffcli.ir.tensor import Shape, TensorType, with_size
from ffcli.ops.onnx.call import Call, along_batch, factor_rule, mac_rule, shape_rule


def _samples(n: Call) -> Dim:
    return n.shape()[0] if n.rank() > 1 else 1


def _need_features(n: Call, expected: int) -> None:
    found = n.shape()[-1]
    n.sizes.equal(found, expected, f"the input has {found} features but the model expects {expected}")


def _labels(n: Call) -> tuple[TensorType, int]:
    """A classifier's first output, and its number of classes."""
    names = n.get("classlabels_strings")
    classes = names or n.get("classlabels_ints") or n.get("classlabels_int64s") or ()
    return TensorType((_samples(n),), "string" if names else "int64"), len(classes)


def _scores(n: Call, count: Dim) -> TensorType:
    return TensorType((_samples(n), count), "float32")


@shape_rule("ml.Scaler ml.Normalizer")
def _scaler(n: Call) -> TensorType:
    return TensorType(n.operand(0).shape, "float32")


@shape_rule("ml.Imputer ml.Binarizer")
def _imputer(n: Call) -> TensorType:
    return n.like(n.operand(0).shape)


@shape_rule("ml.LinearRegressor")
def _linear_regressor(n: Call) -> TensorType:
    targets = n.get("targets", 1)
    _need_features(n, len(n["coefficients"]) // targets)
    return _scores(n, targets)


@shape_rule("ml.LinearClassifier")
def _linear_classifier(n: Call) -> list[TensorType]:
    """One row of coefficients may score two classes."""
    labels, classes = _labels(n)
    rows = len(n.get("intercepts", ()))
    if rows:
        _need_features(n, len(n["coefficients"]) // rows)
    return [labels, _scores(n, 2 if (rows, classes) == (1, 2) else rows or classes)]


@mac_rule("ml.LinearRegressor ml.LinearClassifier")
def _linear_macs(n: Call, y: Shape) -> Dim:
    return _samples(n) * len(n["coefficients"])


@shape_rule("ml.SVMRegressor")
def _svm_regressor(n: Call) -> TensorType:
    return _scores(n, 1)


@shape_rule("ml.SVMClassifier")
def _svm_classifier(n: Call) -> list[TensorType]:
    """With support vectors and no probabilities, there is a score for each pair of classes."""
    labels, classes = _labels(n)
    by_pairs = sum(n.get("vectors_per_class", ())) > 0 and not n.get("prob_a") and classes > 2
    return [labels, _scores(n, classes * (classes - 1) // 2 if by_pairs else classes)]


@shape_rule("ml.TreeEnsembleRegressor")
def _tree_regressor(n: Call) -> TensorType:
    return _scores(n, n.get("n_targets", 1))


@shape_rule("ml.TreeEnsembleClassifier")
def _tree_classifier(n: Call) -> list[TensorType]:
    labels, classes = _labels(n)
    return [labels, _scores(n, classes)]


@shape_rule("ml.FeatureVectorizer")
def _feature_vectorizer(n: Call) -> TensorType:
    return _scores(n, sum(n["inputdimensions"]))


@shape_rule("ml.ArrayFeatureExtractor")
def _feature_extractor(n: Call) -> TensorType:
    picked = with_size(n.shape(), -1, product(n.shape(1)))
    return n.like((1, *picked) if n.rank() == 1 else picked)


@shape_rule("ml.DictVectorizer")
def _dict_vectorizer(n: Call) -> TensorType:
    """Its type is that of the map's values, which a graph does not record."""
    return TensorType((1, len(n.get("string_vocabulary") or n["int64_vocabulary"])), None)


@shape_rule("ml.CastMap")
def _cast_map(n: Call) -> TensorType:
    length = n.get("max_map", 1) if n.get("map_form") == "SPARSE" else n.sizes.fresh()
    dtypes = {"TO_FLOAT": "float32", "TO_STRING": "string", "TO_INT64": "int64"}
    return TensorType((1, length), dtypes[n.get("cast_to", "TO_FLOAT")])


@shape_rule("ml.ZipMap")
def _zip_map(n: Call) -> TensorType:
    return TensorType(None, "sequence")


@factor_rule("ml.Scaler ml.Normalizer ml.Imputer ml.Binarizer")
def _preprocessing_factors(n: Call) -> Factors:
    return Factors(aligned(n.rank(), [n.rank() - 1]))


@factor_rule("ml.LinearRegressor ml.SVMRegressor ml.TreeEnsembleRegressor ml.TreeEnsemble")
def _regressor_factors(n: Call) -> Factors | None:
    return along_batch(n, {0: 0}, [(2, 0)]) if n.rank() == 2 else None


@factor_rule("ml.LinearClassifier ml.SVMClassifier ml.TreeEnsembleClassifier")
def _classifier_factors(n: Call) -> Factors | None:
    return along_batch(n, {0: 0}, [(1, 0), (2, 0)]) if n.rank() == 2 else None
