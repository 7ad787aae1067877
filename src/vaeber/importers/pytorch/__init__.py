"""A graph from a live PyTorch module. torch is never imported here: the module brings it.

`trace` watches a forward pass and knows where every cell of every tensor came from. `rules` says
what each of torch's operators computes, as values on a `sheet`. `outputs` finds the likelihood in
what the pass has `returned`, `wiring` turns the values behind it into nodes, and `reading` checks
those against a second pass. `soundness` refuses what would import as another model.
"""
