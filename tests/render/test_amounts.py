from ffcli.analysis.summary import Amount
from ffcli.ir.dim_syntax import to_dim
from ffcli.render.amounts import column
from ffcli.units import spell_count


def cells(*formulas):
    return column([Amount(to_dim(formula)) for formula in formulas], spell_count)


def test_a_column_is_divided_by_the_symbols_that_most_rows_have():
    assert cells("2000*b*s", "3*b*s*s + 4000*b*s", "5*s", 0) == (["b", "s"], ["2.00k", "4.00k + 3*s", "5*s in all", ""])


def test_rounding_in_a_size_is_smoothed_and_marked():
    assert cells("64*((h + 1)//2)*((w + 1)//2)", "3*h*w") == (["h", "w"], ["~16", "3"])


def test_terms_that_do_not_fit_are_marked():
    assert cells("9000*alpha + 800*beta + 70*gamma + 6*delta", 1, 1)[1][0] == "9.00k*alpha + 800*beta + ..."


def test_an_incomplete_amount_is_a_lower_bound():
    assert column([Amount(5, False), Amount(0, False)], spell_count)[1] == [">= 5", "unknown"]
