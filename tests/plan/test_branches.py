import pytest

from tests.plan.interpreter import exact_plan


def convs_left(b, planned):
    return sum(node.kind == "conv" and node not in planned.edits.dropped for node in b.graph.nodes)


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_convs_and_a_bare_norm_become_one_conv(b, groups):
    x = b.input(4)
    terms = [b.norm(b.conv(x, 4, kernel, groups=groups, pad=True)) for kernel in ((3, 1), 3, (1, 3), 1)]
    planned = exact_plan(b, b.add(b.add(terms[0], b.norm(x)), b.add(*terms[1:])))
    assert (convs_left(b, planned), len(planned.stays), len(planned.merges[0].branches)) == (1, 0, 4)
    assert {fold.into for fold in planned.folds} == {(planned.merges[0].host,)}


def test_a_dilated_depthwise_conv_merges_into_a_large_dense_one(b):
    x = b.input(4)
    y = b.add(b.norm(b.conv(x, 4, 5, pad=True)), b.norm(b.conv(x, 4, 3, dilation=2, groups=4, pad=True)))
    assert convs_left(b, exact_plan(b, y)) == 1


def test_a_separate_zero_pad_counts_as_the_convs_own(b):
    x = b.input(4)
    y = b.add(b.norm(b.conv(b.pad(x, "zeros"), 6, stride=2)), b.norm(b.conv(x, 6, 1, stride=2)))
    assert convs_left(b, exact_plan(b, y)) == 1


def test_terms_from_elsewhere_stay_in_the_sum(b):
    x = b.input(4)
    planned = exact_plan(b, b.add(b.norm(b.conv(x, 4, 1)), b.sigmoid(x), b.norm(x)))
    assert list(planned.edits.terms.values()) == [(0, 1)]


def test_kernels_that_would_need_a_larger_one_stay_apart(b):
    x = b.input(4)
    y = b.add(b.norm(b.conv(x, 4, (1, 7), pad=True)), b.norm(b.conv(x, 4, (7, 1), pad=True)))
    assert not exact_plan(b, y).merges


def test_a_branch_with_another_reader_stays(b):
    x = b.input(4)
    small = b.norm(b.conv(x, 4, 1))
    assert not exact_plan(b, (b.add(b.norm(b.conv(x, 4, pad=True)), small), small)).merges


def test_a_sum_with_no_batch_norm_is_left_alone(b):
    x = b.input(4)
    assert not exact_plan(b, b.add(b.conv(x, 4, pad=True), b.conv(x, 4, 1))).edits.nodes()
