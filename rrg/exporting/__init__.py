"""What export.py needs: the search graph, the precisions and the model card."""
