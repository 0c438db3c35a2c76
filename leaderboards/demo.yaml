suite: demo
defense: [none, tecoa, maxexp]
attack: [pgd20, cw, aa]
n: 1000
