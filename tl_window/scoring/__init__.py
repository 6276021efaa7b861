"""What is said of a reply: whether it is coherent, shows a behaviour, or passes a judge."""
