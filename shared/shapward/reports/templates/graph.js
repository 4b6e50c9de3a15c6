// This script draws the interaction graph. Nodes are positioned on two arcs, with their labels on the outer side.

function initializeGraph(graphData) {
  const [svg, topPercentSlider, minEffectSlider, showAllCheckbox, plotPanel] = [
    "",
    "-top-percent",
    "-min-effect",
    "-show-all",
    "-plots",
  ].map((idSuffix) => document.getElementById("graph" + idSuffix));
  const { nodes, arrows: edges } = graphData;
  const GRAPH_WIDTH = 900,
    LINE_HEIGHT = 14;
  const maxNodeSize = nodes[0].size || 1,
    maxEdgeSize = edges[0]?.size || 1;
  let visibleEdges = [],
    graphHeight = 0,
    selectedItem = null;

  function drawGraph() {
    const pairCount = Math.ceil((topPercentSlider.value * graphData.pairs) / 100 - 1e-9);
    const meetsMinEffect = (index) => nodes[index].size >= minEffectSlider.value * (1 - 1e-9);
    visibleEdges = edges
      .slice(0, 2 * pairCount)
      .filter((edge) => meetsMinEffect(edge.source) && meetsMinEffect(edge.target));
    const connectedNodeIndices = new Set(visibleEdges.map((edge) => edge.source));
    const visibleNodes = nodes.filter(
      (_, index) =>
        meetsMinEffect(index) &&
        (showAllCheckbox.checked || index < graphData.always || connectedNodeIndices.has(index)),
    );
    document.getElementById("graph-top-percent-value").value =
      `${formatNumber(+topPercentSlider.value, 2)}% (${visibleEdges.length / 2} pairs)`;
    document.getElementById("graph-min-effect-value").value =
      `${formatNumber(+minEffectSlider.value, 2)} (${visibleNodes.length} shown)`;

    svg.replaceChildren();
    const [edgeLayer, nodeLayer] = [appendElement(svg, "g"), appendElement(svg, "g")];
    visibleNodes.forEach((node) => drawNode(nodeLayer, node));
    computeLayout(visibleNodes);
    [...visibleEdges].reverse().forEach((edge) => drawEdge(edgeLayer, edge));
  }

  function computeLayout(visibleNodes) {
    const nodesPerSide = Math.ceil(visibleNodes.length / 2);
    const maxLineCount = Math.max(...visibleNodes.map((node) => node.lines.length), 1);
    const rowSpacing = Math.max(LINE_HEIGHT * maxLineCount + 8, 30, Math.min(420 / nodesPerSide, 110));
    graphHeight = nodesPerSide * rowSpacing + 30;
    svg.setAttribute("viewBox", `${-GRAPH_WIDTH / 2} ${-graphHeight / 2} ${GRAPH_WIDTH} ${graphHeight}`);
    // Sort by a golden-ratio sequence to distribute the large nodes, which have most of the edges, evenly along
    // each arc.
    const getSortKey = (index) => (0.618 * Math.floor(index / 2) + (index % 2 ? 0.65 : 0.35)) % 1;
    const indicesBySide = [0, 1].map((side) =>
      [...visibleNodes.keys()]
        .filter((index) => index % 2 === side)
        .sort((index, otherIndex) => getSortKey(index) - getSortKey(otherIndex)),
    );
    visibleNodes.forEach((node, index) => {
      const y = rowSpacing * (indicesBySide[index % 2].indexOf(index) - (indicesBySide[index % 2].length - 1) / 2);
      const x = (index % 2 ? 1 : -1) * 205 * Math.sqrt(1 - 0.9 * (y / (graphHeight / 2)) ** 2);
      node.radius = 4 + (Math.min(rowSpacing / 2, 24) - 5) * Math.sqrt(node.size / maxNodeSize);
      positionNode(node, ...(node.pinnedPosition ?? [x, y]));
    });
  }

  function positionNode(node, x, y) {
    [node.x, node.y] = [x, Math.max(Math.min(y, graphHeight / 2 - 15), 15 - graphHeight / 2)];
    node.element.setAttribute("transform", `translate(${node.x} ${node.y})`);
    node.element.querySelector("circle").setAttribute("r", node.radius);
    for (const textElement of node.element.querySelectorAll("text")) {
      textElement.setAttribute("x", (x < 0 ? -1 : 1) * (node.radius + 6));
      textElement.setAttribute("text-anchor", x < 0 ? "end" : "start");
    }
  }

  function createSelectableElement(parent, className, item, drawDetails) {
    const element = appendElement(parent, "g", { class: className, tabindex: 0, role: "button" });
    element.classList.toggle("selected", item === selectedItem);
    appendElement(element, "title", {}, item.sentence);
    const selectItem = () => {
      selectedItem = item;
      svg.querySelector(".selected")?.classList.remove("selected");
      element.classList.add("selected");
      plotPanel.replaceChildren();
      appendElement(plotPanel, "p", {}, item.sentence);
      const note = drawDetails(appendElement(plotPanel, "div", { class: "plots" }));
      appendElement(
        plotPanel,
        "p",
        { class: "small" },
        note ?? `Each point is a mean over five or more people, in ${graphData.units}.`,
      );
      plotPanel.scrollIntoView({ block: "nearest" });
    };
    element.addEventListener("click", () => (item.wasDragged ? (item.wasDragged = false) : selectItem()));
    element.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      selectItem();
    });
    return (item.element = element);
  }

  function drawNode(parent, node) {
    const element = createSelectableElement(parent, "node", node, (container) =>
      node.fine
        ? drawMainEffectPlot(container, `Main effect of ${node.name}`, node)
        : "A group has no single value to plot against.",
    );
    appendElement(element, "circle", { fill: node.colour, stroke: "white" });
    node.lines.forEach((line, index) =>
      appendElement(element, "text", { y: 4.5 + LINE_HEIGHT * (index - (node.lines.length - 1) / 2) }, line),
    );
    const isIncidentEdge = (edge) => nodes[edge.source] === node || nodes[edge.target] === node;
    const highlightIncidentEdges = (isHighlighted) =>
      visibleEdges.forEach((edge) => edge.element.classList.toggle("dimmed", isHighlighted && !isIncidentEdge(edge)));
    element.addEventListener("pointerenter", () => highlightIncidentEdges(true));
    element.addEventListener("pointerleave", () => highlightIncidentEdges(false));

    let dragStart;
    const getPointerPosition = (event) =>
      new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    element.addEventListener("pointerdown", (event) => {
      element.setPointerCapture(event.pointerId);
      dragStart = { pointer: getPointerPosition(event), x: node.x, y: node.y };
      node.wasDragged = false;
    });
    element.addEventListener("pointermove", (event) => {
      if (!element.hasPointerCapture(event.pointerId)) return;
      const pointerPosition = getPointerPosition(event),
        [dx, dy] = [pointerPosition.x - dragStart.pointer.x, pointerPosition.y - dragStart.pointer.y];
      if (!(node.wasDragged ||= Math.hypot(dx, dy) > 3)) return;
      node.pinnedPosition = [
        Math.max(Math.min(dragStart.x + dx, GRAPH_WIDTH / 2 - 25), 25 - GRAPH_WIDTH / 2),
        dragStart.y + dy,
      ];
      positionNode(node, ...node.pinnedPosition);
      visibleEdges.filter(isIncidentEdge).forEach(updateEdgePath);
    });
  }

  function drawEdge(parent, edge) {
    const element = createSelectableElement(parent, "edge", edge, (container) =>
      edge.trend ? drawEdgePlots(container, edge, nodes[edge.source], nodes[edge.target]) : graphData.unplotted,
    );
    edge.width = 0.8 + (3 * edge.size) / maxEdgeSize;
    appendElement(element, "path", { fill: "none", stroke: "transparent", "stroke-width": 9 });
    const dashPattern = edge.dashed ? "7 5" : "none";
    appendElement(element, "path", {
      fill: "none",
      stroke: edge.colour,
      "stroke-width": edge.width,
      "stroke-dasharray": dashPattern,
    });
    appendElement(element, "polygon", { fill: edge.colour });
    element.setAttribute("opacity", 0.45 + (0.5 * edge.size) / maxEdgeSize);
    updateEdgePath(edge);
  }

  // Draw `edge` as a quadratic Bezier curve. The control point is offset towards the centre and perpendicular to
  // the edge, so that the two edges of a pair do not overlap.
  function updateEdgePath(edge) {
    const [source, target] = [nodes[edge.source], nodes[edge.target]];
    const distance = Math.hypot(target.x - source.x, target.y - source.y) || 1;
    const inwardOffset = source.x * target.x > 0 ? -Math.sign(source.x) * (55 + 0.25 * distance) : 0;
    const controlPoint = [
      (source.x + target.x) / 2 + inwardOffset - (16 * (target.y - source.y)) / distance,
      (source.y + target.y) / 2 + (16 * (target.x - source.x)) / distance,
    ];
    const getOffsetPoint = (node, axialOffset, normalOffset = 0) => {
      const angle = Math.atan2(controlPoint[1] - node.y, controlPoint[0] - node.x),
        [cosine, sine] = [Math.cos(angle), Math.sin(angle)];
      return [
        node.x + (node.radius + axialOffset) * cosine - normalOffset * sine,
        node.y + (node.radius + axialOffset) * sine + normalOffset * cosine,
      ];
    };
    const arrowheadLength = 7 + 1.5 * edge.width;
    const [, hitAreaPath, visiblePath, arrowhead] = edge.element.children;
    for (const path of [hitAreaPath, visiblePath])
      path.setAttribute(
        "d",
        `M${getOffsetPoint(source, 0)}Q${controlPoint} ${getOffsetPoint(target, arrowheadLength)}`,
      );
    arrowhead.setAttribute(
      "points",
      [
        getOffsetPoint(target, 1),
        getOffsetPoint(target, arrowheadLength + 1, arrowheadLength / 2.4),
        getOffsetPoint(target, arrowheadLength + 1, -arrowheadLength / 2.4),
      ].join(" "),
    );
  }

  Object.assign(topPercentSlider, { max: graphData.most_percent, value: graphData.percent });
  Object.assign(minEffectSlider, { max: Math.max(maxNodeSize, graphData.least), value: graphData.least });
  showAllCheckbox.parentElement.hidden = nodes.length <= graphData.always;
  for (const input of [topPercentSlider, minEffectSlider, showAllCheckbox]) input.addEventListener("input", drawGraph);
  appendLegend(document.getElementById("graph-legend"), graphData.key);
  document.getElementById("graph-interactive").hidden = false;
  drawGraph();
}

const graphDataElement = document.getElementById("graph-data");
if (graphDataElement) initializeGraph(JSON.parse(graphDataElement.textContent));
