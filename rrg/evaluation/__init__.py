"""What evaluate.py needs: scoring, controls, results, the plot and the page."""
