"""A formula in a file of format 1 keeps the meaning that it was fitted with."""

from survweight.storage.migration import from_format_1


def test_operators_and_rounding_are_respelt_outside_quotes():
    old = "y ~ scale(a / 3 // 10) + I(2 * `b %` % 7 %in% 1) + round(c) + np.round(c) + I(g == 'a%')"
    new = (
        "y ~ scale(a / 3 %/% 10) + I(2 * `b %` %% 7 %in% 1) + np.round(c) + np.round(c) + "
        "I(g == 'a%')"
    )
    assert (
        from_format_1({"type": "Formula", "fields": {"text": old}}, None)["fields"]["text"] == new
    )
    design = {"type": "Design", "fields": {"memories": {"dict": {"scale(a // 2)": 1}}}}
    assert from_format_1(design, None)["fields"]["memories"] == {"dict": {"scale(a %/% 2)": 1}}
