"""Models of the kinds that users bring, in NumPy and SciPy.

Each is (transition, reward, discount). A decision process has row `s * A + a` and reward [S, A]. Rows may
sum to less than 1, and the rest ends the episode.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy import ndimage

Arrays = tuple[sp.csr_array, np.ndarray, float]
# Left, down, right and up, as in FrozenLake.
HEADINGS = ((0, -1), (1, 0), (0, 1), (-1, 0))


def from_moves(moves: Iterable[tuple[Any, Any]], num_states: int | None = None) -> sp.csr_array:
    """Each move is (every row's target, its chance). Moves to one target add up."""
    targets, chances = zip(*(np.broadcast_arrays(*move) for move in moves), strict=True)
    count = len(targets[0])
    positions = np.tile(np.arange(count), len(targets)), np.concatenate(targets)
    matrix = sp.csr_array(
        (np.concatenate(chances).astype(float), positions), shape=(count, num_states or count)
    )
    matrix.eliminate_zeros()
    return matrix


def decision_process(actions: Sequence[tuple[sp.csr_array, Any]], discount: float) -> Arrays:
    """From each action's matrix and reward."""
    size = actions[0][0].shape[0]
    order = np.arange(len(actions) * size).reshape(-1, size).T.ravel()
    reward = np.column_stack([np.broadcast_to(paid, size) for _, paid in actions]).astype(float)
    return sp.vstack([matrix for matrix, _ in actions], format="csr")[order], reward, discount


def under(transition: sp.csr_array, policy: np.ndarray) -> sp.csr_array:
    starts = np.arange(0, policy.size + 1, policy.shape[1])
    return (sp.csr_array((policy.ravel(), np.arange(policy.size), starts)) @ transition).sorted_indices()


def uniform(model: Arrays) -> Arrays:
    """The chain of the uniform policy."""
    transition, reward, discount = model
    return under(transition, np.full(reward.shape, 1 / reward.shape[1])), reward.mean(axis=1), discount


def neighbours(side: int) -> list[np.ndarray]:
    """Each cell's neighbour at each heading. At the edge it is the cell itself."""
    x, y = np.divmod(np.arange(side**2), side)
    return [(x + dx).clip(0, side - 1) * side + (y + dy).clip(0, side - 1) for dx, dy in HEADINGS]


def layered(
    depth: int, width: int = 40, num_actions: int = 3, discount: float = 1.0, branching: int = 3
) -> Arrays:
    """An episode of fixed length, with random moves from each layer to the next."""
    rng, rows = np.random.default_rng(0), np.arange(depth * width * num_actions)
    ahead = (rows // (num_actions * width) + 1) * width
    chances = rng.dirichlet(np.ones(branching), rows.size).T * (ahead < depth * width)
    targets = (ahead + rng.integers(width, size=chances.shape)) % (depth * width)
    reward = rng.normal(size=(depth * width, num_actions))
    return from_moves(zip(targets, chances, strict=True), depth * width), reward, discount


def ruin(size: int, up: float) -> Arrays:
    """A gambler's chance of leaving at the top before the bottom."""
    matrix = sp.diags_array([1 - up, up], offsets=[-1, 1], shape=(size, size), format="csr")
    return matrix, up * (np.arange(size) == size - 1), 1.0


def overflow(capacity: int, arrival: float = 0.25, first: float = 0.4, second: float = 0.35) -> Arrays:
    """The chance that one of two queues in series fills up before both empty: a rare event."""
    a, b = np.divmod(np.arange(capacity**2), capacity)
    moves, reward = [], np.zeros(capacity**2)
    events = (arrival, a + 1, b), (first, a - (a > 0), b + (a > 0)), (second, a, b - (b > 0))
    for chance, new_a, new_b in events:
        full = np.maximum(new_a, new_b) == capacity
        reward += chance * full
        moves.append(
            (
                np.where(full, 0, new_a * capacity + new_b),
                chance * (~full & (new_a + new_b > 0) & (a + b > 0)),
            )
        )
    return from_moves(moves), reward, 1.0


def web(size: int, discount: float = 0.9999) -> Arrays:
    """Pages with a power law of links: most within a site of 50 pages, and the rest to popular pages."""
    rng = np.random.default_rng(0)
    degree = rng.zipf(2.0, size).clip(max=size // 10)
    page = np.repeat(np.arange(size), degree)
    local = rng.random(page.size) < 0.85
    target = np.where(
        local, page - page % 50 + rng.integers(50, size=page.size), size * rng.random(page.size) ** 6
    )
    return (
        sp.csr_array((1 / degree[page], (page, target.astype(int) % size)), shape=(size, size)),
        rng.normal(size=size),
        discount,
    )


def wells(side: int, coldness: float = 4.0, discount: float = 0.999999) -> Arrays:
    """A Metropolis walk among twelve deep wells, which it seldom leaves."""
    x, y = np.array(np.divmod(np.arange(side**2), side)) / side
    energy = np.cos(8 * np.pi * x) + np.cos(6 * np.pi * y)
    moves = [
        (target, np.exp(-coldness * (energy[target] - energy).clip(0)) / 4) for target in neighbours(side)
    ]
    rejected = (1 - sum(chance for _, chance in moves)).clip(0)
    return from_moves([*moves, (np.arange(side**2), rejected)]), np.sin(5 * x) - y, discount


def pendulum(side: int, num_actions: int = 5, discount: float = 0.9999) -> Arrays:
    """Swinging up, on a grid that is periodic in the angle, with bilinear interpolation."""
    i, j = np.divmod(np.arange(side**2), side)
    angle, speed = np.pi * (2 * i / side - 1), 8 * (2 * j / (side - 1) - 1)
    actions = []
    for torque in np.linspace(-2, 2, num_actions):
        new_speed = (speed + 0.05 * (15 * np.sin(angle) + 3 * torque)).clip(-8, 8)
        across, up = (
            (angle + 0.05 * new_speed + np.pi) / (2 * np.pi) * side,
            (new_speed + 8) / 16 * (side - 1),
        )
        left, low = np.floor(across).astype(int), np.minimum(up.astype(int), side - 2)
        corners = [
            ((left + di) % side * side + low + dj, abs(1 - di - (across - left)) * abs(1 - dj - (up - low)))
            for di, dj in itertools.product((0, 1), repeat=2)
        ]
        actions.append((from_moves(corners), -(angle**2 + 0.1 * speed**2 + 0.001 * torque**2)))
    return decision_process(actions, discount)


def inventory(
    size: int, num_actions: int = 10, spread: int = 100, lot: int = 40, discount: float = 0.9999
) -> Arrays:
    """Order some lots, then meet a bell-shaped demand. Its rows are wide."""
    demand = np.arange(spread)
    chances = np.exp(-18 * (demand / spread - 0.5) ** 2)
    chances /= chances.sum()
    actions = []
    for lots in range(num_actions):
        stock = np.minimum(np.arange(size) + lots * lot, size - 1)
        sales = sum(
            chance * np.minimum(stock, wanted) for wanted, chance in zip(demand, chances, strict=True)
        )
        moves = [((stock - wanted).clip(0), chance) for wanted, chance in zip(demand, chances, strict=True)]
        actions.append((from_moves(moves), 5 * sales - 0.01 * stock - 2 * lots * lot - 100 * (lots > 0)))
    return decision_process(actions, discount)


def savings(num_assets: int, num_shocks: int = 15, num_actions: int = 11, discount: float = 0.999) -> Arrays:
    """Assets that move a few cells, times a dense income shock."""
    shock, assets = np.linspace(-1, 1, num_shocks), np.linspace(0, 50, num_assets)
    persistence = np.exp(-0.5 * ((shock - 0.95 * shock[:, None]) / 0.15) ** 2)
    persistence /= persistence.sum(axis=1, keepdims=True)
    actions = []
    for change in np.arange(num_actions) - num_actions // 2:
        kept = (np.arange(num_assets) + change).clip(0, num_assets - 1)
        consumption = np.add.outer(1.001 * assets - assets[kept], np.exp(shock)).ravel()
        actions.append(
            (
                sp.kron(from_moves([(kept, 1)]), sp.csr_array(persistence), format="csr"),
                -1 / consumption.clip(0.01),
            )
        )
    return decision_process(actions, discount)


def engine_replacement(size: int, cost: float = 10.0, discount: float = 0.9999) -> Arrays:
    """Rust (1987): keep a bus engine as its mileage grows, or replace it."""
    mileage = np.arange(size)

    def wear(start: np.ndarray) -> sp.csr_array:
        return from_moves(
            (np.minimum(start + step, size - 1), chance) for step, chance in enumerate((0.35, 0.6, 0.05))
        )

    return decision_process(
        [(wear(mileage), -0.0026 * mileage * (90 / size) ** 2), (wear(0 * mileage), -cost)], discount
    )


def lake(side: int, holes: float = 0.2, seed: int = 0, discount: float = 1.0) -> Arrays:
    """A random FrozenLake. Holes and the goal end the episode, and the goal pays 1."""
    rng = np.random.default_rng(seed)
    while True:
        ends = rng.random(side**2) < holes
        ends[[0, -1]] = False
        regions = ndimage.label(~ends.reshape(side, side))[0]
        if regions[0, 0] == regions[-1, -1]:
            break
    ends[-1], actions = True, []
    for heading in range(4):
        targets = [neighbours(side)[(heading + turn) % 4] for turn in (-1, 0, 1)]
        reward = sum(~ends & (target == side**2 - 1) for target in targets) / 3
        actions.append((from_moves((target, (~ends & ~ends[target]) / 3) for target in targets), reward))
    return decision_process(actions, discount)


def labyrinth(
    side: int, slip: float = 0.0, discount: float = 1.0, *, sparse: bool = False, gaps: float = 0.0
) -> Arrays:
    """A depth-first maze, whose routes are very long. A step costs 1, or if `sparse` only the goal pays.

    `gaps` is the chance, at each step of the carving, of opening one more wall.
    """
    rng, adjacent = np.random.default_rng(0), np.transpose(neighbours(side)).tolist()
    doors, seen, path = np.tile(np.arange(side**2), (4, 1)), {0}, [0]

    def open_one(cell: int, headings: list[int]) -> int:
        heading = headings[rng.integers(len(headings))]
        other = adjacent[cell][heading]
        doors[heading, cell], doors[(heading + 2) % 4, other] = other, cell
        return other

    while path:
        cell = path[-1]
        inside = [heading for heading in range(4) if adjacent[cell][heading] != cell]
        if gaps and rng.random() < gaps:
            open_one(cell, inside)
        if unseen := [heading for heading in inside if adjacent[cell][heading] not in seen]:
            path.append(open_one(cell, unseen))
            seen.add(path[-1])
        else:
            path.pop()
    goal = np.arange(side**2) == side**2 - 1
    matrices = [
        from_moves(
            (doors[heading], ~goal * (slip / 4 + (1 - slip) * (heading == action))) for heading in range(4)
        )
        for action in range(4)
    ]
    return decision_process([(matrix, goal - 1.0 + sparse) for matrix in matrices], discount)


def river_swim(size: int, discount: float = 0.9999) -> Arrays:
    """Strehl & Littman (2008): a small reward downstream, and a large one far upstream."""
    here = np.arange(size)
    down, up = (here - 1).clip(0), (here + 1).clip(max=size - 1)
    swim = from_moves([(down, 0.05), (here, 0.6), (up, 0.35)])
    return decision_process(
        [(from_moves([(down, 1)]), 0.005 * (here == 0)), (swim, here == size - 1)], discount
    )


def small_2048(height: int = 2, width: int = 3, top: int = 6) -> Arrays:
    """The game on a small board, until a tile of 2^top appears. A move that changes nothing ends it."""
    cells = np.arange(height * width).reshape(height, width)
    directions = [lines.tolist() for lines in (cells, cells[:, ::-1], cells.T, cells.T[:, ::-1])]

    def slide(board: tuple[int, ...], lines: list[list[int]]) -> tuple[tuple[int, ...], int]:
        after, score = [0] * len(board), 0
        for line in lines:
            tiles = [board[cell] for cell in reversed(line) if board[cell]]
            for cell in line[: len(tiles)]:
                after[cell] = tiles.pop() if tiles else 0
                if tiles and tiles[-1] == after[cell]:
                    after[cell] = tiles.pop() + 1
                    score += 2 ** after[cell]
        return tuple(after), score

    boards = [(1, 1) + (0,) * (cells.size - 2)]
    numbers, entries, scores = {boards[0]: 0}, [], []
    for board in boards:
        for lines in directions:
            after, score = slide(board, lines)
            empty = (
                [cell for cell, tile in enumerate(after) if not tile]
                if after != board and max(after) < top
                else []
            )
            for cell, (tile, chance) in itertools.product(empty, ((1, 0.9), (2, 0.1))):
                successor = (*after[:cell], tile, *after[cell + 1 :])
                if numbers.setdefault(successor, len(boards)) == len(boards):
                    boards.append(successor)
                entries.append((len(scores), numbers[successor], chance / len(empty)))
            scores.append(score)
    rows, columns, chances = zip(*entries, strict=True)
    return (
        sp.csr_array((chances, (rows, columns)), shape=(len(scores), len(boards))),
        np.reshape(scores, (-1, 4)) * 1.0,
        1.0,
    )
