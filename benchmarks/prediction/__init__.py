"""`nnunet-ext predict` beside `nnUNetv2_predict`, as whole commands."""
