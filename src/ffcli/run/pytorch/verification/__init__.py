"""`verify --backend torch`: one training step of a plan in real processes, compared with a single process's."""
