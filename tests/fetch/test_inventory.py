import asyncio

import numpy as np

from kvd.fetch.inventory import Holding, Inventory, inventory_in_steps
from kvd.system.turns import STEP


def test_steps_that_number_their_holdings_differently_add_up():
    keys, asked = np.arange(3 * STEP + 7) // 500, []

    def look(_, some):
        asked.append(len(some))
        shapes, kinds = np.unique(-some, return_inverse=True)
        return Inventory([Holding((-shape,)) for shape in shapes.tolist()], kinds)

    holdings, kinds = asyncio.run(inventory_in_steps(look, None, keys))
    assert [holdings[kind].shape[0] for kind in kinds] == keys.tolist()
    assert len(holdings) == 7 and max(asked) == STEP
