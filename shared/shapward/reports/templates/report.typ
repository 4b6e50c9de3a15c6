#let report = json("report.json")
#let text-colour = rgb("#1c2530")
#let muted-colour = rgb("#56616e")
#let border-colour = rgb("#d5dae0")
#let accent-colour = rgb("#005a8d")
#let panel-background = rgb("#f1f5f8")
#let badge-colours = (adjusted: (accent-colour, white), associated: (rgb("#cfe8f8"), text-colour), model: (rgb("#e8eaed"), text-colour))

#set document(title: report.title)
#set text(font: report.families, size: 8.6pt, fill: text-colour, ligatures: false, hyphenate: false)
#set par(leading: 0.62em, spacing: 0.95em)
#set page(paper: "a4", margin: (x: 18mm, top: 16mm, bottom: 19mm), footer: context {
  set text(6.8pt, fill: muted-colour)
  grid(columns: (1fr, auto), gutter: 2em, [Shapward #h(1em) #report.footnote], counter(page).display("1 / 1", both: true))
})
#show heading.where(level: 1): it => block(above: 2em, below: 0.9em, sticky: true, width: 100%,
  stroke: (bottom: 0.6pt + border-colour), inset: (bottom: 5pt), text(13pt, fill: accent-colour, it.body))
#show heading.where(level: 2): it => block(above: 1.5em, below: 0.8em, sticky: true, text(9.6pt, it.body))

// Allow line breaks in strings of at least `max-length` non-space characters, so that they do not overflow.
// A break follows a separator if there is one, and otherwise the longest chunk that fits.
#let break-long-words(max-length, body) = {
  let chunk-pattern = regex("[^_./-]{0," + str(max-length - 2) + "}\\S")
  show regex("\\S{" + str(max-length) + ",}"): it => it.text.matches(chunk-pattern).map(match => box(match.text)).join()
  body
}
#show: break-long-words.with(36)
#let render-caption(label, body) = text(7.6pt, fill: muted-colour)[#strong[#label #context counter(label).display().] #body]

#let block-renderers = (
  Text: it => {
    if it.style == "heading" { heading(level: 2, it.text) }
    else if it.style == "small" { par(text(7.6pt, fill: muted-colour, it.text)) }
    else if it.style == "alert" {
      block(width: 100%, inset: 8pt, fill: rgb("#fdf0e6"), stroke: (left: 2.5pt + rgb("#d55e00")), strong(it.text))
    } else { par(it.text) }
  },
  BulletList: it => list(spacing: 0.8em, ..it.items),
  MetricGrid: it => grid(columns: (1fr,) * calc.clamp(it.items.len(), 3, 4), gutter: 6pt, inset: 7pt,
    ..it.items.map(((value, label, detail)) => grid.cell(fill: panel-background)[
      #text(14pt, fill: accent-colour, strong(value)) \ #text(7.6pt, label) \ #text(6.8pt, fill: muted-colour, detail)
    ])),
  FindingList: (it, sticky: false) => for (evidence, sentence) in it.items {
    let (badge-fill, badge-text-colour) = badge-colours.at(evidence)
    block(breakable: false, sticky: sticky, spacing: 0.9em, grid(columns: (60pt, 1fr), gutter: 8pt,
      block(width: 100%, fill: badge-fill, radius: 3pt, inset: 3.5pt,
        align(center, text(6.8pt, fill: badge-text-colour, strong(report.evidence.at(evidence))))),
      pad(top: 2pt, sentence)))
  },
  Table: it => {
    counter("Table").step()
    block(sticky: true, above: 1.5em, below: 0.5em, render-caption("Table", it.caption))
    set text(7pt)
    let text-column-count = it.text_column_count
    // Text columns with long values divide the width that remains after the auto-sized columns.
    let column-lengths = range(text-column-count).map(column-index => calc.max(..it.rows.map(row => row.at(column-index).clusters().len())))
    let get-column-width(length) = if length <= 21 and length < calc.max(..column-lengths) { auto } else { 1fr * calc.clamp(length, 30, if text-column-count == 2 { 60 } else { 36 }) }
    set table.cell(breakable: text-column-count == it.header.len())
    block(breakable: it.rows.len() > 12 or text-column-count == it.header.len(), break-long-words(if text-column-count > 2 { 13 } else { 22 }, table(
      columns: column-lengths.map(get-column-width) + (auto,) * (it.header.len() - text-column-count),
      align: (x, y) => (if x < text-column-count { left } else { right }) + (if y == 0 { bottom } else { top }),
      stroke: (x, y) => (bottom: if y == 0 { 0.7pt + muted-colour } else { 0.3pt + border-colour }),
      inset: (x: 5pt, y: 3.4pt),
      table.header(..it.header.map(name => strong(name.split("|").join(linebreak())))),
      ..it.rows.flatten(),
    )))
  },
  Figure: it => block(breakable: false, above: 1.2em, below: 1.4em, {
    counter("Figure").step()
    layout(_ => {
      let figure-image = image(it.name + ".svg", alt: it.caption)
      if measure(figure-image).height > 660pt { align(center, image(it.name + ".svg", alt: it.caption, height: 660pt)) }
      else { figure-image }
    })
    block(above: 0.4em, render-caption("Figure", it.caption))
  }),
)

#block(below: 0.9em, text(18pt, strong(report.title)))
#text(fill: muted-colour, report.subtitle)
#for (section-index, section) in report.sections.enumerate() {
  if section-index == 1 { pagebreak() }
  if section-index > 0 { heading(section.title) }
  for (block-index, item) in section.blocks.enumerate() {
    let next-block = section.blocks.at(block-index + 1, default: (kind: none))
    if item.kind == "FindingList" { (block-renderers.FindingList)(item, sticky: next-block.kind == "Figure") }
    else if item.kind == "Text" and item.style != "heading" { block(sticky: next-block.kind in ("Figure", "Text") and section-index > 0, (block-renderers.Text)(item)) }
    else { block-renderers.at(item.kind)(item) }
  }
}
