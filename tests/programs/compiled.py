import torch

import tests  # noqa: F401  # Which makes fork the default.


@torch.compile(backend="eager")
def total(loader):
    result = torch.zeros(())
    for batch in loader:
        result = result + batch.sum()
    return result


print(*(total(torch.utils.data.DataLoader(torch.arange(8.0), 2, num_workers=count)).item() for count in (0, 1)))
