"""`results/report.html`, its figures, and the main table as CSV and LaTeX."""
