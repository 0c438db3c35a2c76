suite: demo
defense: [none, tecoa, pmg, fare, maxexp, geodefend, geodefend-base, geodefend-at, tta]
attack: [pgd20, cw, aa]
n: 500
