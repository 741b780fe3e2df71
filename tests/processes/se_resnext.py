"""`se_resnext50` in PyTorch, under the same names."""

from torch import nn


class Gate(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.fc1 = nn.Linear(channels, channels // 16)
        self.fc2 = nn.Linear(channels // 16, channels)

    def forward(self, x):
        return x * self.fc2(self.fc1(x.mean((2, 3))).relu()).sigmoid()[:, :, None, None]


class Block(nn.Module):
    def __init__(self, channels, width, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(channels, width, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, stride, 1, groups=32, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = nn.Conv2d(width, 2 * width, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(2 * width)
        nn.init.zeros_(self.bn3.weight)
        self.se = Gate(2 * width)
        self.downsample = nn.Sequential()
        if channels != 2 * width:
            self.downsample.append(nn.Conv2d(channels, 2 * width, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(2 * width))

    def forward(self, x):
        y = self.bn1(self.conv1(x)).relu_()
        y = self.bn2(self.conv2(y)).relu_()
        return self.se(self.bn3(self.conv3(y))).add_(self.downsample(x)).relu_()


class SeResNeXt50(nn.Sequential):
    def __init__(self, classes=1000):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.relu = nn.ReLU(inplace=True)
        self.pool = nn.MaxPool2d(3, 2, 1)
        channels = 64
        for stage, blocks in enumerate((3, 4, 6, 3)):
            layer, width = nn.Sequential(), 128 << stage
            for block in range(blocks):
                layer.append(Block(channels, width, 2 if block == 0 and stage > 0 else 1))
                channels = 2 * width
            self.add_module(f"layer{stage + 1}", layer)
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2))
        self.fc = nn.Linear(channels, classes)
