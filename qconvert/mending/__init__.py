"""The steps of `repair`. Each changes a view of the checkpoint, which is written last."""
