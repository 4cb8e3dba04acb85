"""Steps that put other steps inside a branch or a loop. Results are worked out trip by trip, with their noise."""

import numpy as np
from drafting import RUNS, Value, require
from onnx import TensorProto, helper
from steps import STEPS, any_axis, is_fixed, step

from support.examples import ort_release

MOST_TRIPS = 4


def chain(d, x):
    for _ in range(d.between(1, 3)):
        x = d.choose(STEPS)(d, x)
        require(x.is_well_behaved())
    return d.Identity(x)


def graph(d, nodes, inputs, outputs):
    require(ort_release() >= (1, 27))  # older ones cannot give Kiln a node with its bodies
    outputs = [helper.make_empty_tensor_value_info(x) if isinstance(x, str) else x for x in outputs]
    return helper.make_graph(nodes, d.name("body"), inputs, outputs)


def declared(name, element=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, element, None if element == TensorProto.FLOAT else [])


def by_run(d, values):
    """An input with one of these in each run."""
    remaining = iter(values)
    return d.input([], lambda _: next(remaining))


def gathered(name, values_by_run, combine):
    """In each run, that run's values combined."""
    return Value(
        name,
        *(
            [combine([getattr(x, field)[run] for x in values]) for run, values in enumerate(values_by_run)]
            for field in ("arrays", "noisy")
        ),
        is_exact=False,
    )


def last(arrays):
    return arrays[-1]


@step(2)
def branch(d, x):
    taken = [d.chance() for _ in range(RUNS)]
    sizes = [array.size for array in x.arrays]
    if sizes[0] != sizes[1] and d.chance():
        condition, taken = d.Equal(d.Size(x), sizes[0]), [True, False]
    elif d.chance():
        condition = by_run(d, taken)
    else:
        condition = d.Greater(by_run(d, [np.float32(side) for side in taken]), 0.5)
    bodies, results = {}, []
    for name in ("else_branch", "then_branch"):
        with d.inside_body() as nodes:
            results.append(chain(d, x))
        bodies[name] = graph(d, nodes, [], [results[-1].name])
    require(results[0].rank == results[1].rank)
    y = gathered(d.name("if"), [[results[int(side)]] for side in taken], last)
    d.add_worked_out("If", [condition.name], [y], **bodies)
    return y


@step(4)
def loop(d, x):
    """Carries a value, and collects another from each trip, as an output of the body or in a sequence."""
    is_constant, ends_itself, in_sequence = d.chance(0.3), d.chance(0.3), d.chance()
    trips = [d.between(1, MOST_TRIPS)] * RUNS if is_constant else [d.between(1, MOST_TRIPS) for _ in range(RUNS)]
    count = d.constant(trips[0]) if is_constant else by_run(d, trips)
    carried = d.stand_in(x)
    with d.inside_body() as nodes:
        made = chain(d, carried)
        following = d.Identity(made) if made.shape == x.shape else d.Tanh(carried)
    states, pieces = [x], []
    for _ in range(max(trips)):
        values = d.replay(nodes, {carried.name: states[-1]})
        states.append(values[following.name])
        pieces.append(values[made.name])
    require(all(piece.shape == made.shape and piece.is_well_behaved() for piece in pieces))

    trip, going, goes_on, sequence, longer, empty, full = (d.name("loop") for _ in range(7))
    if ends_itself:
        nodes.append(helper.make_node("Add", [trip, d.constant(1).name], [done := d.name("done")]))
        nodes.append(helper.make_node("Less", [done, count.name], [goes_on]))
    else:
        nodes.append(helper.make_node("Identity", [going], [goes_on]))
    operands = ["" if ends_itself else count.name, d.constant(True).name, x.name]
    inputs = [declared(trip, TensorProto.INT64), declared(going, TensorProto.BOOL), declared(carried.name)]
    final = gathered(d.name("final"), [[states[n]] for n in trips], last)
    pieces_by_run = [pieces[:n] for n in trips]
    if in_sequence and not d.is_bfloat16:  # which no sequence can hold
        stacks = made.rank == 0 or d.chance()
        axis = d.between(0, made.rank - 1 + stacks)
        d.nodes.append(helper.make_node("SequenceEmpty", [], [empty], dtype=TensorProto.FLOAT))
        nodes.append(helper.make_node("SequenceInsert", [sequence, made.name], [longer]))
        inputs.append(helper.make_tensor_sequence_value_info(sequence, TensorProto.FLOAT, None))
        body = graph(d, nodes, inputs, [goes_on, following.name, longer])
        d.add_worked_out("Loop", [*operands, empty], [final, full], body=body)
        join = np.stack if stacks else np.concatenate
        collected = gathered(d.name("joined"), pieces_by_run, lambda arrays: join(arrays, axis))
        d.add_worked_out("ConcatFromSequence", [full], [collected], axis=axis, new_axis=int(stacks))
    else:
        collected = gathered(d.name("stacked"), pieces_by_run, np.stack)
        body = graph(d, nodes, inputs, [goes_on, following.name, made.name])
        d.add_worked_out("Loop", operands, [final, collected], body=body)
    return collected if collected.rank <= 5 and (made.shape != x.shape or d.chance()) else final


@step(2)
def scan(d, x):
    axis = any_axis(d, x) % x.rank
    require(is_fixed(x.shape[axis]) and x.shape[axis] <= 2 * MOST_TRIPS and x.arrays[1].size)
    with d.inside_body():
        slices = [d.Gather(x, position, axis=axis) for position in range(x.shape[axis])]
    first, backward = d.input(slices[0].shape), d.chance()
    state, element = d.stand_in(first), d.stand_in(slices[0])
    with d.inside_body() as nodes:
        following = d.Tanh(d.Add(state, element))
        made = chain(d, following)
    states, pieces = [first], []
    for piece in slices[:: -1 if backward else 1]:
        values = d.replay(nodes, {state.name: states[-1], element.name: piece})
        states.append(values[following.name])
        pieces.append(values[made.name])
    require(made.rank < 5 and made.arrays[1].size and all(piece.shape == made.shape for piece in pieces))
    # The CPU provider needs the ranks.
    outputs = [helper.make_tensor_value_info(x.name, TensorProto.FLOAT, [None] * x.rank) for x in (following, made)]
    new_axis = d.between(0, made.rank)
    y = gathered(d.name("scanned"), [pieces] * RUNS, lambda arrays: np.stack(arrays, new_axis))
    d.add_worked_out(
        "Scan",
        [first.name, x.name],
        [gathered(d.name("final"), [states] * RUNS, last), y],
        body=graph(d, nodes, [declared(state.name), declared(element.name)], outputs),
        num_scan_inputs=1,
        scan_input_axes=[axis],
        scan_input_directions=[int(backward)],
        scan_output_axes=[new_axis],
    )
    return y
