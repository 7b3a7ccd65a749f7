"""The shapes of `ai.onnx.ml` operators, against onnxruntime."""

import pytest

from tests.formats.onnx.oracle import exact, model

TREE = (
    'nodes_treeids=[0], nodes_nodeids=[0], nodes_featureids=[0], nodes_modes=["LEAF"], nodes_values=[0.0], '
    "nodes_truenodeids=[0], nodes_falsenodeids=[0]"
)
SVM = 'kernel_type="RBF", kernel_params=[1.0, 0.0, 3.0]'
SIX = "[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]"
THREE = f"{SVM}, classlabels_ints=[0,1,2], vectors_per_class=[1,1,1], support_vectors={SIX}, coefficients={SIX}"
TWO = f"{SVM}, classlabels_ints=[0,1], vectors_per_class=[1,2], support_vectors={SIX}, coefficients=[1.0, 2.0, 3.0]"
EIGHT, TWELVE = str([1.0] * 8), str([1.0] * 12)

NODES = [
    "y = ml.Scaler<offset=[0.0], scale=[2.0]>(i)",
    'y = ml.Normalizer<norm="L2">(i)',
    "y = ml.Imputer<imputed_value_floats=[1.0]>(x)",
    "y = ml.Binarizer(x)",
    f"y = ml.LinearRegressor<coefficients={SIX}, targets=3>(x)",
    "y = ml.LinearRegressor<coefficients=[1.0, 2.0]>(v)",
    f"y, p = ml.LinearClassifier<coefficients={SIX}, intercepts=[0.0, 0.0, 0.0], classlabels_ints=[4,5,6]>(x)",
    "y, p = ml.LinearClassifier<coefficients=[1.0, 2.0], intercepts=[0.0], classlabels_ints=[0,1]>(x)",
    f"y = ml.SVMRegressor<{SVM}, n_supports=3, support_vectors={SIX}, coefficients=[1.0, 2.0, 3.0], rho=[0.0]>(x)",
    f"y, p = ml.SVMClassifier<{THREE}, rho=[0.0, 0.0, 0.0]>(x)",
    f"y, p = ml.SVMClassifier<{TWO}, rho=[0.0]>(x)",
    f"y, p = ml.SVMClassifier<{SVM}, classlabels_ints=[0,1,2,3], vectors_per_class=[1,1,1,1], "
    f"support_vectors={EIGHT}, coefficients={TWELVE}, rho={SIX}>(x)",
    f"y, p = ml.SVMClassifier<{SVM}, classlabels_ints=[0,1,2,3], vectors_per_class=[1,1,1,1], "
    f"support_vectors={EIGHT}, coefficients={TWELVE}, rho={SIX}, prob_a={SIX}, prob_b={SIX}>(x)",
    f"y = ml.TreeEnsembleRegressor<{TREE}, n_targets=3, target_treeids=[0], target_nodeids=[0], target_ids=[0], "
    "target_weights=[1.0]>(x)",
    f"y, p = ml.TreeEnsembleClassifier<{TREE}, classlabels_int64s=[0,1], class_treeids=[0], class_nodeids=[0], "
    "class_ids=[0], class_weights=[1.0]>(x)",
    "y = ml.FeatureVectorizer<inputdimensions=[2, 2]>(x, x)",
    "y = ml.ArrayFeatureExtractor(x, picks)",
    "y = ml.ArrayFeatureExtractor(v, picks)",
    "y = ml.OneHotEncoder<cats_int64s=[0, 1, 2]>(i)",
]


@pytest.mark.parametrize("node", NODES, ids=lambda node: node.partition("ml.")[2][:24])
def test_a_classical_operator_has_the_shapes_that_onnxruntime_gives(node):
    text = f"(float[b,2] x, int64[b,2] i, float[2] v) => () {{ {node.replace('ml.', 'ai.onnx.ml.')} }}"
    proto = model(text, picks=[1, 0, 1])
    proto.opset_import.add(domain="ai.onnx.ml", version=1)
    assert exact(proto, {"b": 1}, {"b": 5}).symbols == ("b",)
