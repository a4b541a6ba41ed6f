"""Splits a graph into what reads the sample, what reads the class, and steps on each pair."""

from functools import reduce

import torch
from torch import Tensor

from pyzsl.nn._plan import Branch, Linear, Plan, Step
from pyzsl.nn._program import Here
from pyzsl.nn._trace.affine import SPLITS, Affine, Matrix, composed, exact, factors
from pyzsl.nn._trace.graph import ROWS, Graph, Node, in_order, own_copy, program_of
from pyzsl.nn._trace.spellings import for_fusion
from pyzsl.ops._activations import ACTIVATIONS

_SIDES = "sample", "class"


class UnfusableError(Exception):
    """The message names the operation that the kernels cannot compute."""


def _two_rows(node: Node) -> UnfusableError:
    return UnfusableError(f"{node.origin} needs an earlier hidden layer, as a residual branch does")


def _activation(node: Node) -> tuple[str, float] | None:
    """The step that computes `node` from its first argument."""
    name, rest = node.name, node.args[1:]
    if name in ("relu", "sigmoid", "tanh", "silu"):
        return name, 0.0
    if name == "gelu":
        return "gelu_tanh" if node.kwargs.get("approximate") == "tanh" else "gelu", 0.0
    if name == "prelu" and isinstance(rest[0], Tensor) and len(rest[0].unique()) == 1:
        return "leaky_relu", float(rest[0].flatten()[0])
    if not all(part is None or isinstance(part, (int, float)) for part in rest):
        return None
    if name == "leaky_relu" or (name == "elu" and rest[1:] == [1, 1]):
        return name, float(rest[0])
    if (name, *rest) in (("clamp", 0, None), ("clamp_min", 0), ("threshold", 0, 0)):
        return "relu", 0.0
    return None


class _Fuser:
    """Follows a graph with one row for each pair, as the kernels do.

    Affine operations are only composed. They become steps when something else needs their result.
    """

    def __init__(self, graph: Graph, fold_branches: bool) -> None:
        self.graph, self.fold_branches = graph, fold_branches
        self.forms: dict[Node, Affine] = {
            n: Affine.identity(n) for n in (graph.z, graph.attributes)
        }
        self.steps: list[Step] = []
        self.terms: dict[str, list[Affine]] = {side: [] for side in _SIDES}
        self.row: Node | None = None  # what the steps so far compute

    def _stored(self, values: Tensor) -> Tensor:
        if not values.float().isfinite().all():
            raise UnfusableError("forward holds a constant that is not finite in float32")
        return own_copy(values.float().to(self.graph.device))

    def _affine_in_inputs(self, node: Node) -> Affine | None:
        if node.reads or node.row_shape is None:
            return self.forms.get(node)
        # A constant that was repeated for each row.
        row = program_of(node, [self.graph.z])(torch.empty(1, device=self.graph.device))
        return Affine({}, exact(row[0]))

    def _form(self, node: Node) -> Affine | None:
        """A branch that is not affine is taken as it is."""
        form = self._affine_in_inputs(node)
        return Affine.identity(node) if form is None and node.row_shape is not None else form

    def _apply(self, operation: str, side: str, term: Affine) -> None:
        start = sum(len(earlier.bias) for earlier in self.terms[side])
        self.terms[side].append(term)
        self.steps.append(Step(operation, len(term.bias), side, start))

    def _compute(self, form: Affine, reader: Node) -> None:
        """Adds the steps after which the row holds `form`."""
        rows = {node: matrix for node, matrix in form.parts.items() if node.joint}
        if list(rows) != ([] if self.row is None else [self.row]):
            raise _two_rows(reader)
        bias, width, started = form.bias, len(form.bias), bool(rows)
        for matrix in rows.values():
            if matrix.columns is None:
                weight, values = self._stored(matrix.values), self._stored(bias)
                self.steps.append(Step("linear", width, values=values, weight=weight))
                bias = torch.zeros_like(bias)
            elif not matrix.diagonal:
                raise UnfusableError(
                    f"{reader.origin} takes a hidden row that was cut, joined or reordered"
                )
            elif (matrix.values != 1).any():
                self.steps.append(Step("multiply", width, values=self._stored(matrix.values)))
        for side in _SIDES:
            if parts := {node: m for node, m in form.parts.items() if node.reads == {side}}:
                self._apply("add" if started else "load", side, Affine(parts, bias))
                bias, started = torch.zeros_like(bias), True
        if not started:
            self._apply("load", "class", form)
        elif bias.any():
            self.steps.append(Step("add", width, values=self._stored(bias)))

    def _now_holds(self, node: Node) -> Affine:
        self.row = node
        return Affine.identity(node)

    def _modulated(self, node: Node) -> Affine | None:
        pair = factors(node, self._form)
        if pair is None:
            return None
        row, gain = sorted(pair, key=lambda form: (len(form.reads) < 2, "sample" not in form.reads))
        if len(gain.reads) != 1:
            return None
        self._compute(row, node)
        self._apply("multiply", gain.reads.pop(), gain)
        return self._now_holds(node)

    def _normalized(self, node: Node, form: Affine) -> Affine | None:
        _, shape, weight, bias, eps, _ = node.args
        if torch.Size(shape).numel() != node.width or len(node.operands) > 1:
            return None
        self._compute(form, node)
        self.steps.append(Step("normalize", node.width, parameter=float(eps)))
        form = self._now_holds(node)
        form = form if weight is None else form.scaled(weight.flatten())
        return form if bias is None else form.plus(Affine({}, exact(bias).flatten()))

    def _joint(self, node: Node) -> Affine | None:
        if node.row_shape is None or node.dtype != torch.float32:
            return None
        if (form := composed(node, self._form)) is not None:
            return form
        if node.name == "mul":
            return self._modulated(node)
        form = self._form(node.args[0]) if isinstance(node.args[0], Node) else None
        if form is not None and node.name == "layer_norm":
            return self._normalized(node, form)
        if form is None or (activation := _activation(node)) is None:
            return None
        self._compute(form, node)
        self.steps.append(Step(activation[0], node.width, parameter=activation[1]))
        return self._now_holds(node)

    def follow(self, output: Node) -> None:
        for node in in_order(output):
            if node.name in SPLITS or node in self.forms:
                continue  # each piece of a split is followed by itself
            if node.joint:
                if (form := self._joint(node)) is None:
                    raise UnfusableError(
                        f"{node.origin} reads both the sample and the class, and has no fused form"
                    )
                if any(part.joint and part is not self.row for part in form.parts):
                    raise _two_rows(node)
                self.forms[node] = form
            elif node.reads and self.fold_branches:
                form = composed(node, self._affine_in_inputs)
                if form is not None:
                    self.forms[node] = form
        last = self._form(output)
        assert last is not None
        self._compute(last, output)

    def _node_of(self, source: Node, matrix: Matrix) -> Node:
        node, width = source.flattened(), len(matrix.values)
        if matrix.columns is None:
            return node.then("linear.default", self._stored(matrix.values), width=width)
        if not matrix.diagonal:
            columns = matrix.columns.to(self.graph.device)
            node = node.then("index_select.default", 1, columns, width=width)
        plain = (matrix.values == 1).all()
        return node if plain else node.then("mul.Tensor", self._stored(matrix.values))

    def _node_of_term(self, term: Affine) -> Node:
        shape = ROWS, len(term.bias)
        options = {"dtype": torch.float32, "device": Here()}
        parts = [self._node_of(*part) for part in term.parts.items()]
        parts = parts or [Node("full.default", [list(shape), 0], shape, kwargs=options)]
        node = reduce(lambda total, part: total.then("add.Tensor", part), parts)
        return node.then("add.Tensor", self._stored(term.bias)) if term.bias.any() else node

    def branch(self, side: str) -> Branch:
        given = self.graph.z if side == "sample" else self.graph.attributes
        # A side that the generator ignores still has a row, which nothing reads.
        terms = self.terms[side] or [Affine({}, exact(0.0).repeat(1))]
        # A catalogue's rows are flat whatever the generator takes, but latents are not.
        flat = side == "class" or given.row_shape == (given.width,)
        if flat and all(node is given for term in terms for node in term.parts):
            blocks = [
                term.parts[given].dense()
                if term.parts
                else term.bias.new_zeros(len(term.bias), given.width)
                for term in terms
            ]
            bias = torch.cat([term.bias for term in terms])
            return Linear(self._stored(torch.cat(blocks)), self._stored(bias))
        nodes = [self._node_of_term(term) for term in terms]
        whole = Node("cat.default", [nodes, 1], (ROWS, sum(node.width for node in nodes)))
        return program_of(whole if len(nodes) > 1 else nodes[0], [given])


def fused(graph: Graph, fold_branches: bool) -> Plan:
    """Raises `UnfusableError`. Without `fold_branches`, what reads one input stays as written."""
    fuser = _Fuser(graph, fold_branches)
    fuser.follow(for_fusion(graph.output))
    steps, head, activation = fuser.steps, None, "identity"
    end = len(steps) - (steps[-1].operation in ACTIVATIONS)
    if (last := steps[end - 1]).weight is not None and last.values is not None:
        head = Linear(last.weight, last.values)
        activation = steps[end].operation if end < len(steps) else activation
        steps = steps[: end - 1]
    branches = fuser.branch("sample"), fuser.branch("class")
    return Plan("module", *branches, tuple(steps), head=head, activation=activation)


def _before_reshapes(node: Node) -> Node:
    while node.name == "reshape":
        node = node.args[0]
    return node


def tiled(graph: Graph, reason: str) -> Plan:
    """The whole graph as a program, but for a last layer that is linear."""
    last, activation = _before_reshapes(graph.output), "identity"
    if last.name in ACTIVATIONS:
        last, activation = _before_reshapes(last.args[0]), last.name
    if last.name == "linear" and last.dtype == torch.float32 and last.operands == last.args[:1]:
        hidden, weight, bias = last.args
        if hidden.row_shape is not None and weight.shape == (graph.output.width, hidden.width):
            bias = weight.new_zeros(()) if bias is None else bias
            head = Linear(own_copy(weight), own_copy(bias.flatten().expand(len(weight))))
            body = graph.program(hidden)
            return Plan("module", body=body, reason=reason, head=head, activation=activation)
    return Plan("module", body=graph.program(graph.output), reason=reason)
