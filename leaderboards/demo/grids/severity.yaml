suite: demo
defense: [none, tecoa, pmg, fare, maxexp]
attack: [pgd20, cw]
eps: [2/255, 4/255, 8/255, 16/255]
seed: [0, 1, 2]
n: 500
