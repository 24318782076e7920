import numpy as np
import pytest

from bnfold.graph import Costs, NewBias, Refusal, Role
from bnfold.plan import broken_norms, plan
from tests.plan.interpreter import NumpyBuilder, exact_plan, reasons
from tests.topologies import TOPOLOGIES


@pytest.mark.parametrize("case", TOPOLOGIES, ids=str)
def test_topology(case, b):
    planned = exact_plan(b, case.build(b), exhaustive=case.needs_clamp)
    assert len(planned.stays) == case.kept
    assert case.because in reasons(planned)


def test_a_fold_edits_only_its_layer_and_names_it(b):
    y = b.conv(b.relu(b.norm(b.conv(b.input(3), 4, name="stem"), name="bn")), 4)
    planned = exact_plan(b, y)
    assert [node.name for node in planned.edits.weights] == ["stem"]
    assert [(fold.name, fold.into[0].name, fold.how) for fold in planned.folds] == [
        ("bn", "stem", "into the layer before")
    ]


def test_a_norm_absorbed_by_another_is_reported_where_both_end_up(b):
    planned = exact_plan(b, b.conv(b.norm(b.norm(b.input(3))), 4, name="head"))
    assert [[node.name for node in fold.into] for fold in planned.folds] == [["head"], ["head"]]


def test_keep_leaves_a_norm_and_its_statistics_alone(b):
    planned = exact_plan(b, b.norm(b.norm(b.conv(b.input(3), 4), name="block[0]/bn")), keep=["block[0]/bn"])
    assert not planned.edits.nodes()
    assert "you asked to keep block[0]/bn" in reasons(planned)


def test_a_norm_over_the_sequence_axis_stays_even_if_the_sizes_fit(b):
    planned = exact_plan(b, b.norm(b.dense(b.input(4, (4,)), 4)))
    assert "does not keep its channels apart" in reasons(planned)


def test_a_constant_along_the_width_is_no_channel_scale(b):
    assert not exact_plan(b, b.affine(b.conv(b.input(3, (4, 4)), 4, 1), scale=[1, 2, 3, 4])).edits.nodes()


def test_channels_are_followed_through_a_shuffle_both_ways(b):
    y = b.norm(b.shuffle(b.conv(b.input(3), 6)))
    assert not exact_plan(b, b.conv(b.shuffle(b.norm(b.sigmoid(y))), 4)).stays


def test_a_locked_layer_gives_its_reason(b):
    y = b.norm(b.conv(b.input(3), 4, node={"locked": Refusal("conv is quantised", "fold first")}))
    (stay,) = exact_plan(b, y).stays
    assert "conv is quantised" in stay.refusal.reason
    assert stay.refusal.remedy == "fold first"


def test_a_shared_kernel_is_edited_once_where_its_uses_agree_and_copied_where_not(b):
    x = b.input(3)
    uses = [b.norm(b.conv(x, 4, name="shared"), name=name) for name in ("one", "one", "other")]
    first, second, third = exact_plan(b, (*uses, b.conv(x, 4, name="shared"))).edits.weights.values()
    assert first is second
    assert third.kernel is not first.kernel


def test_tied_calls_that_disagree_stay_as_they_are(b):
    x = b.input(3)
    planned = exact_plan(b, tuple(b.norm(b.conv(x, 4, name="conv", node={"tie": "conv"})) for _ in range(2)))
    assert not planned.edits.nodes()
    assert "conv is called in several places" in reasons(planned)


def test_a_shift_passes_a_layer_that_can_have_no_bias(b):
    x = b.conv(b.norm(b.input(4)), 4, groups=4, bias=False, new_bias=NewBias.IMPOSSIBLE)
    assert not exact_plan(b, b.conv(x, 6, 1)).stays


def test_a_separate_bias_add_does_not_stay_beside_the_new_bias(b):
    x = b.affine(b.conv(b.input(3), 2, bias=False, new_bias=NewBias.EXTRA_OP), shift=[[[1]], [[2]]])
    planned = exact_plan(b, b.norm(x))
    assert len(planned.edits.bypassed) == 2
    assert len(planned.folds) == 1


def test_a_separate_bias_add_with_no_norm_near_it_is_left(b):
    x = b.affine(b.conv(b.input(3), 2, bias=False, new_bias=NewBias.EXTRA_OP), shift=[[[1]], [[2]]])
    assert not exact_plan(b, x).edits.nodes()


def test_input_normalisation_and_layer_scales_go_but_are_no_batch_norms(b):
    x = b.input(2)
    x = b.affine(b.affine(b.affine(x, 1 / 255, role=Role.CONSTANT), shift=[[[-0.4]], [[-0.5]]]), [[[4]], [[5]]])
    planned = exact_plan(b, b.affine(b.conv(b.sigmoid(b.conv(x, 4)), 2), [[[0.1]], [[0.2]]]))
    assert [fold.is_norm for fold in planned.folds] == [False, False]
    assert len(planned.edits.bypassed) == 4


def test_scalar_arithmetic_inside_a_model_goes_only_under_exhaustive(b):
    y = b.conv(b.affine(b.sigmoid(b.conv(b.input(3), 4)), 1 / 6), 4)
    assert not exact_plan(b, y).folds
    assert exact_plan(b, y, exhaustive=True).folds


def test_a_hand_built_norm_is_named_by_its_scope(b):
    (fold,) = exact_plan(b, b.hand_norm(b.conv(b.input(3), 4))).folds
    assert (fold.name, fold.is_norm, len(fold.nodes)) == ("hand1", True, 4)


def test_sign_and_size_go_different_ways_around_a_max_pool(b):
    x = b.conv(b.input(3), 4)
    y = b.conv(b.max_pool(b.norm(x, gamma=[-1e-12, 1, -1, 2], beta=[0, 1, 2, 3])), 4)
    assert not exact_plan(b, (y, b.conv(x, 2))).stays


def test_a_clamp_is_made_only_where_it_pays():
    def stays(costs, signs):
        b = NumpyBuilder(costs=costs)
        return exact_plan(b, b.conv(b.relu(b.norm(b.input(4), signs=signs)), 4, 1)).stays

    assert "exhaustive" in stays(Costs(), "positive")[0].refusal.remedy
    assert not stays(Costs(one_sided_clamp_pays=True), "positive")
    assert stays(Costs(one_sided_clamp_pays=True), "both")
    assert not stays(Costs(True, True), "both")


def test_a_clamp_that_the_format_cannot_hold_gives_its_reason(b):
    y = b.conv(b.relu(b.norm(b.input(4)), locked=Refusal("an .h5 file cannot hold a clamp")), 4, 1)
    assert ".h5" in reasons(exact_plan(b, y, exhaustive=True))


def test_a_negative_variance_is_reported_and_never_folded(b):
    with np.errstate(invalid="ignore"):
        graph = b.finish(b.norm(b.conv(b.input(3), 2), variance=[1, -1], name="bad"))
    assert broken_norms(graph) == ["bad"]
    assert not plan(graph).edits.nodes()


def test_a_deep_stream_is_planned_without_recursion(b):
    x = b.conv(b.input(2, (1, 1)), 2, 1)
    for _ in range(1200):
        x = b.add(x, b.conv(b.relu(b.norm(x, gamma=[0.01, 0.02], beta=[0.01, -0.01], variance=[1, 1])), 2, 1))
    planned = exact_plan(b, b.conv(x, 2, 1))
    assert len(planned.folds) == 1200


def test_thousands_of_norms_fold_through_one_concat(b):
    x = b.input(2, (1, 1))
    assert not exact_plan(b, b.conv(b.concat(*(b.norm(x) for _ in range(2000))), 2, 1)).stays


def test_in_a_crowd_each_norm_goes_the_way_that_it_would_alone():
    b = NumpyBuilder(costs=Costs(True, True))
    x = b.input(2, (1, 1))
    parts = {
        "into the layer before": lambda name: b.norm(b.conv(x, 2, 1), name=name),
        "into the layer after": lambda name: b.norm(x, name=name),
        "clamp": lambda name: b.relu(b.norm(x, name=name)),
        "blocked": lambda name: b.relu(b.norm(x, name=name), locked=Refusal("it is fixed")),
    }
    joined = b.concat(*(part(f"{how}/{index}") for index in range(12) for how, part in parts.items()))
    planned = exact_plan(b, b.conv(joined, 2, 1))
    assert [stay.name for stay in planned.stays] == [f"blocked/{index}" for index in range(12)]
    assert all(fold.name.partition("/")[0] in fold.how for fold in planned.folds)


def test_norms_of_a_crowd_that_are_added_to_each_other_fold_exactly(b):
    x = b.input(2, (1, 1))
    planned = exact_plan(b, b.conv(b.concat(*(b.add(b.norm(x), b.norm(b.relu(x))) for _ in range(20))), 2, 1))
    assert len(planned.folds) >= 20
