name: model_stock # the mean, shrunk towards the base by how little the inputs agree
