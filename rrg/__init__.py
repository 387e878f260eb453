"""Preference-steered chest X-ray report drafting. The output is a draft for a radiologist, never a diagnosis."""
