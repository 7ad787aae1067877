"""Models from other libraries.

An importer lists the `steps` from an input to each output; `assembly` folds them into layers.
"""

from vaeber.importers.state_dict import from_state_dict
from vaeber.importers.torch_module import from_torch

__all__ = ["from_state_dict", "from_torch"]
