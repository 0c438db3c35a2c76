suite: demo-retrieval
defense: [none, tecoa, pmg, fare, maxexp]
attack: [pgd20, bert-attack, gbda, co-attack, sga]
n: 100
