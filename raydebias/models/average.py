"""The mean of a network's weights over several steps."""

from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_swa_multi_avg_fn


class WeightAverage:
    """Of weights and running statistics. The network itself is not copied, since it refers to its whole run."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._mean = AveragedModel(self._current(), multi_avg_fn=get_swa_multi_avg_fn())

    def add(self, earlier: int) -> None:
        """Add the present weights to a mean of `earlier` ones. The step tells that count, so no checkpoint does."""
        self._mean.n_averaged.fill_(earlier)
        self._mean.update_parameters(self._current())

    def tensors(self) -> dict[str, Tensor]:
        """The means, by their names in the network."""
        return dict(zip(self._floats(), self._mean.parameters(), strict=True))

    def _floats(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._network.state_dict().items() if tensor.is_floating_point()}

    def _current(self) -> nn.ParameterList:
        return nn.ParameterList([nn.Parameter(tensor, requires_grad=False) for tensor in self._floats().values()])
