"""Pictures that stay readable at any size.

graph -> steps (an operator with its weights) -> outline (nested boxes, repeats found)
      -> view (the boxes that are open, and the edges that then show) -> DOT, SVG, PNG or a web page
"""
