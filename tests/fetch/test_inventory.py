import asyncio

import numpy as np

from kvd.fetch.inventory import STEP, Holding, Inventory, inventory_in_steps


def test_steps_that_number_their_holdings_differently_add_up():
    keys, asked = np.arange(3 * STEP + 7) // 1000, []

    def look(_, some):
        asked.append(len(some))
        shapes, kinds = np.unique(-some, return_inverse=True)
        return Inventory([Holding((-shape,)) for shape in shapes.tolist()], kinds)

    holdings, kinds = asyncio.run(inventory_in_steps(look, None, keys))
    assert [holdings[kind].shape[0] for kind in kinds] == keys.tolist()
    assert len(holdings) == 7 and max(asked) == STEP
