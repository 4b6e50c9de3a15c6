// This script draws line plots of binned means for the selected graph node or edge. Names are inserted only as text
// nodes.

const SERIES_COLOURS = ["#0072b2", "#8a939e", "#d55e00", "#009e73", "#cc79a7", "#56b4e9", "#e69f00"];

function appendElement(parent, tagName, attributes = {}, text = "") {
  const isSvgElement = tagName === "svg" || parent instanceof SVGElement;
  const child = isSvgElement
    ? document.createElementNS("http://www.w3.org/2000/svg", tagName)
    : document.createElement(tagName);
  for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
  child.textContent = text;
  return parent.appendChild(child);
}

function formatNumber(value, significantDigits = 3) {
  const text = Number(value.toPrecision(significantDigits)).toLocaleString("en", {
    maximumSignificantDigits: significantDigits,
  });
  return text.replace("-", "−");
}

function appendLegend(listElement, entries) {
  for (const [symbol, colour, label] of entries) {
    const listItem = appendElement(listElement, "li");
    appendElement(listItem, "b", {}, symbol + " ").style.color = colour;
    listItem.append(label);
  }
}

function createLinearScale(values, rangeStart, rangeEnd) {
  const minValue = Math.min(...values),
    domainWidth = Math.max(...values) - minValue || 1;
  const powerOfTen = 10 ** Math.floor(Math.log10(domainWidth / 5));
  const tickStep = powerOfTen * [1, 2, 5, 10].find((factor) => factor * powerOfTen >= domainWidth / 5);
  const ticks = [];
  for (let tickIndex = Math.ceil(minValue / tickStep); tickIndex * tickStep <= minValue + domainWidth; tickIndex++)
    ticks.push(tickIndex * tickStep + 0);
  return { toPixel: (value) => rangeStart + ((value - minValue) / domainWidth) * (rangeEnd - rangeStart), ticks };
}

// `bins` has `x` and, for a categorical feature, `names`. Each series has `y`, which is null for bins with too few
// rows.
function drawLinePlot(parent, title, axisLabel, bins, series) {
  const container = appendElement(parent, "div");
  appendElement(appendElement(container, "p"), "b", {}, title);
  const yValues = series.flatMap((dataSeries) => dataSeries.y).filter((y) => y !== null);
  if (!yValues.length) return appendElement(container, "p", { class: "small" }, "Too few people to show.");
  const svg = appendElement(container, "svg", { viewBox: "0 0 400 190", role: "img", "aria-label": title });
  const xValues = bins.names ? bins.names.map((_, index) => index) : bins.x;
  const xScale = createLinearScale(bins.names ? [-0.5, xValues.length - 0.5] : xValues, 70, 385);
  const yScale = createLinearScale([0, ...yValues], 165, 8);
  for (const tick of yScale.ticks) {
    appendElement(svg, "path", { d: `M62 ${yScale.toPixel(tick)}H395`, stroke: tick ? "#e8eaed" : "#8a939e" });
    appendElement(svg, "text", { x: 57, y: yScale.toPixel(tick) + 4, "text-anchor": "end" }, formatNumber(tick));
  }
  const hasLongLabels = bins.names?.some((name) => name.length > 48 / xValues.length);
  for (const tick of bins.names ? xValues : xScale.ticks) {
    const label = !bins.names ? formatNumber(tick, 6) : hasLongLabels ? tick + 1 : bins.names[tick];
    appendElement(svg, "text", { x: xScale.toPixel(tick), y: 184, "text-anchor": "middle" }, label);
  }
  for (const { y: values, colour } of series) {
    const points = xValues.flatMap((xValue, index) =>
      values[index] === null ? [] : [[xScale.toPixel(xValue), yScale.toPixel(values[index])]],
    );
    if (!bins.names)
      appendElement(svg, "polyline", { points: points.join(" "), fill: "none", stroke: colour, "stroke-width": 2 });
    for (const [cx, cy] of points) appendElement(svg, "circle", { cx, cy, r: 3.5, fill: colour });
  }
  const categoryLegend = hasLongLabels
    ? ` (${bins.names.map((name, index) => `${index + 1}: ${name}`).join(", ")})`
    : "";
  appendElement(container, "p", { class: "axis-label" }, axisLabel + categoryLegend);
  const namedSeries = series.filter((dataSeries) => dataSeries.name);
  appendLegend(
    appendElement(container, "ul", { class: "legend" }),
    namedSeries.map((dataSeries) => ["●", dataSeries.colour, dataSeries.name]),
  );
}

function drawMainEffectPlot(parent, title, node) {
  drawLinePlot(parent, title, node.axis, node.fine, [{ y: node.main, colour: SERIES_COLOURS[0] }]);
}

function drawEdgePlots(parent, edge, source, target) {
  const colours = source.strata.length === 2 ? [SERIES_COLOURS[0], SERIES_COLOURS[2]] : SERIES_COLOURS;
  const buildStratumSeries = (rows) =>
    rows.map((y, index) => ({ y, name: source.strata[index], colour: colours[index % colours.length] }));
  drawMainEffectPlot(parent, `A. Main effect of ${target.name}`, target);
  drawLinePlot(parent, `B. Interaction with ${source.name}`, target.axis, target.coarse, buildStratumSeries(edge.raw));
  drawLinePlot(
    parent,
    "C. The same, times the sign of the main effect",
    target.axis,
    target.coarse,
    buildStratumSeries(edge.signed),
  );
  drawLinePlot(parent, "D. The trend: above zero amplifies", source.axis, source.fine, [
    { y: edge.trend, colour: SERIES_COLOURS[0] },
  ]);
}
