# pyright: reportArgumentType=false, reportAssignmentType=false
# pyright: reportAttributeAccessIssue=false, reportGeneralTypeIssues=false
"""The recurrence of a bidirectional LSTM, with one kernel launch for each pass.

A program takes a block of sequences in one direction through all steps. It suits many short
sequences, as in TF-GridNet. The cell state and all arithmetic but the products are in fp32.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_FORWARD_OPTIONS = {"block_rows": 32, "block_units": 64, "block_inner": 32, "num_warps": 8}
_BACKWARD_OPTIONS = {"block_rows": 32, "block_units": 64, "block_inner": 128, "num_warps": 8}


def run_bidirectional_lstm(projected: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Compute the hidden states of both directions, (time, batch, 2 * hidden), from zero states.

    Args:
        projected: The inputs times their weights, (time, batch, 2 * 4 * hidden): the forward
            direction first, and the gates in the order of `nn.LSTM`.
        weight: The recurrent weights, (2, 4 * hidden, hidden).
        bias: The sum of both biases, (2, 4 * hidden).
    """
    weight = weight.to(projected.dtype).contiguous()
    return _Recurrence.apply(projected.contiguous(), weight, bias.contiguous())


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        (length, row_count, _), hidden_size = projected.shape, weight.shape[2]
        states = projected.new_empty(length, row_count, 2 * hidden_size)
        cells = torch.empty_like(states, dtype=torch.float32)
        gates = torch.empty_like(projected) if any(ctx.needs_input_grad) else None
        grid = triton.cdiv(row_count, _FORWARD_OPTIONS["block_rows"]), 2
        _forward_kernel[grid](
            *(projected, weight, bias, gates, cells, states, length, row_count, hidden_size),
            **_FORWARD_OPTIONS,
        )
        ctx.save_for_backward(weight, gates, cells, states)
        return states

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weight, gates, cells, states = ctx.saved_tensors
        (length, row_count, _), hidden_size = gates.shape, weight.shape[2]
        gate_gradients, cell_gradients = torch.empty_like(gates), torch.zeros_like(cells[0])
        grid = triton.cdiv(row_count, _BACKWARD_OPTIONS["block_rows"]), 2
        _backward_kernel[grid](
            *(weight, gates, cells, gradients[0].contiguous(), gate_gradients, cell_gradients),
            *(length, row_count, hidden_size),
            **_BACKWARD_OPTIONS,
        )
        forward_gradients, reverse_gradients = gate_gradients.mT.chunk(2, dim=1)
        forward_states, reverse_states = states.chunk(2, dim=2)
        by_step = (
            forward_gradients[1:] @ forward_states[:-1],
            reverse_gradients[:-1] @ reverse_states[1:],
        )
        weight_gradient = torch.stack([products.sum(0) for products in by_step])
        bias_gradient = gate_gradients.sum((0, 1), dtype=torch.float32).view(2, -1)
        return gate_gradients, weight_gradient, bias_gradient


@triton.jit
def _compute_tanh(values: tl.tensor) -> Any:
    return 2 * tl.sigmoid(2 * values) - 1


@triton.jit
def _get_position(step: tl.tensor, length: tl.tensor, row_count: tl.tensor) -> Any:
    """Return the offset of the program's direction's `step` in (time, batch, direction)."""
    time = tl.where(tl.program_id(1) == 0, step, length - 1 - step)
    return time.to(tl.int64) * row_count * 2


@triton.jit(do_not_specialize=["length", "row_count"])
def _forward_kernel(
    projected: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    gates: tl.tensor,
    cells: tl.tensor,
    states: tl.tensor,
    length: tl.tensor,
    row_count: tl.tensor,
    hidden_size: tl.tensor,
    block_rows: tl.constexpr,
    block_units: tl.constexpr,
    block_inner: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * block_rows + tl.arange(0, block_rows)[:, None]
    lanes = 2 * rows + tl.program_id(1)  # offsets in (batch, direction)
    weight += tl.program_id(1) * 4 * hidden_size * hidden_size
    bias += tl.program_id(1) * 4 * hidden_size
    for step in range(length):
        current = _get_position(step, length, row_count)
        previous = _get_position(step - 1, length, row_count)
        has_previous = rows < tl.where(step > 0, row_count, 0)
        for first_unit in range(0, hidden_size, block_units):
            units = first_unit + tl.arange(0, block_units)[None, :]
            mask = (rows < row_count) & (units < hidden_size)
            offsets = lanes * hidden_size + units
            gate_offsets = lanes * 4 * hidden_size + units
            cell_pointers = cells + previous * hidden_size + offsets
            cell = tl.load(cell_pointers, has_previous & mask, other=0.0)
            inputs, products = (), ()
            for gate in tl.static_range(4):
                pointers = projected + (4 * current + gate) * hidden_size + gate_offsets
                inputs += (tl.load(pointers, mask, other=0.0),)
                products += (tl.zeros((block_rows, block_units), tl.float32),)
            for first_inner in range(0, hidden_size, block_inner):
                inner = first_inner + tl.arange(0, block_inner)
                state = tl.load(
                    states + previous * hidden_size + (lanes * hidden_size + inner[None, :]),
                    has_previous & (inner < hidden_size)[None, :],
                    other=0.0,
                )
                updated = ()
                for gate in tl.static_range(4):
                    weights = tl.load(
                        weight + (gate * hidden_size + units) * hidden_size + inner[:, None],
                        (units < hidden_size) & (inner < hidden_size)[:, None],
                        other=0.0,
                    )
                    updated += (tl.dot(state, weights, products[gate]),)
                products = updated
            activations = ()
            for gate in tl.static_range(4):
                total = products[gate] + inputs[gate].to(tl.float32)
                total += tl.load(bias + gate * hidden_size + units, units < hidden_size, other=0.0)
                activation = _compute_tanh(total) if gate == 2 else tl.sigmoid(total)
                activations += (activation,)
                if gates is not None:
                    pointers = gates + (4 * current + gate) * hidden_size + gate_offsets
                    tl.store(pointers, activation.to(gates.dtype.element_ty), mask)
            input_gate, forget_gate, candidate, output_gate = activations
            cell = forget_gate * cell + input_gate * candidate
            output = (output_gate * _compute_tanh(cell)).to(states.dtype.element_ty)
            tl.store(cells + current * hidden_size + offsets, cell, mask)
            tl.store(states + current * hidden_size + offsets, output, mask)
        tl.debug_barrier()  # the next step reads states that other threads wrote


@triton.jit(do_not_specialize=["length", "row_count"])
def _backward_kernel(
    weight: tl.tensor,
    gates: tl.tensor,
    cells: tl.tensor,
    state_gradients: tl.tensor,
    gate_gradients: tl.tensor,
    cell_gradients: tl.tensor,
    length: tl.tensor,
    row_count: tl.tensor,
    hidden_size: tl.tensor,
    block_rows: tl.constexpr,
    block_units: tl.constexpr,
    block_inner: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * block_rows + tl.arange(0, block_rows)[:, None]
    lanes = 2 * rows + tl.program_id(1)
    gate_size = 4 * hidden_size
    weight += tl.program_id(1) * gate_size * hidden_size
    for steps_done in range(length):
        step = length - 1 - steps_done
        current = _get_position(step, length, row_count)
        previous = _get_position(step - 1, length, row_count)
        following = _get_position(step + 1, length, row_count)
        has_previous = rows < tl.where(step > 0, row_count, 0)
        has_following = rows < tl.where(steps_done > 0, row_count, 0)
        for first_unit in range(0, hidden_size, block_units):
            units = first_unit + tl.arange(0, block_units)[None, :]
            mask = (rows < row_count) & (units < hidden_size)
            offsets, gate_offsets = lanes * hidden_size + units, lanes * gate_size + units
            cell = tl.load(cells + current * hidden_size + offsets, mask, other=0.0)
            previous_cell = tl.load(
                cells + previous * hidden_size + offsets, has_previous & mask, other=0.0
            )
            carried = tl.load(cell_gradients + offsets, mask, other=0.0)
            direct = tl.load(state_gradients + current * hidden_size + offsets, mask, other=0.0)
            activations = ()
            for gate in tl.static_range(4):
                pointers = gates + (4 * current + gate) * hidden_size + gate_offsets
                activations += (tl.load(pointers, mask, other=0.0),)
            of_state = tl.zeros((block_rows, block_units), tl.float32)
            for first_inner in range(0, gate_size, block_inner):
                inner = first_inner + tl.arange(0, block_inner)
                of_following = tl.load(
                    gate_gradients + following * gate_size + (lanes * gate_size + inner[None, :]),
                    has_following & (inner < gate_size)[None, :],
                    other=0.0,
                )
                weights = tl.load(
                    weight + inner[:, None] * hidden_size + units,
                    (inner < gate_size)[:, None] & (units < hidden_size),
                    other=0.0,
                )
                of_state = tl.dot(of_following, weights, of_state)
            of_state += direct.to(tl.float32)
            input_gate, forget_gate = activations[0].to(tl.float32), activations[1].to(tl.float32)
            candidate, output_gate = activations[2].to(tl.float32), activations[3].to(tl.float32)
            squashed = _compute_tanh(cell)
            of_cell = carried + of_state * output_gate * (1 - squashed * squashed)
            tl.store(cell_gradients + offsets, of_cell * forget_gate, mask)
            of_gates = (
                of_cell * candidate * input_gate * (1 - input_gate),
                of_cell * previous_cell * forget_gate * (1 - forget_gate),
                of_cell * input_gate * (1 - candidate * candidate),
                of_state * squashed * output_gate * (1 - output_gate),
            )
            for gate in tl.static_range(4):
                pointers = gate_gradients + (4 * current + gate) * hidden_size + gate_offsets
                tl.store(pointers, of_gates[gate].to(gates.dtype.element_ty), mask)
        tl.debug_barrier()  # the next step reads gradients that other threads wrote
