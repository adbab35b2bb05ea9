"""The page's look."""

STYLE = """
:root { --ink: #1c2733; --grey: #5b6774; --rule: #dde2e7; --wash: #f4f6f8; --blue: #0067a1 }
* { box-sizing: border-box }
body {
  font: 15px/1.5 system-ui, "Segoe UI", Helvetica, Arial, sans-serif;
  color: var(--ink); background: white; max-width: 1120px; margin: 0 auto; padding: 32px 32px 64px;
}
h1 { font-size: 30px; line-height: 1.2; margin: 0 0 6px }
h2 { font-size: 21px; margin: 36px 0 6px; padding-top: 20px; border-top: 1px solid var(--rule) }
h3 { font-size: 16px; margin: 24px 0 4px }
h1, h3, p, summary, figcaption { overflow-wrap: anywhere }
p { max-width: 62em; margin: 6px 0 12px }
.note, dt, figcaption span { color: var(--grey) }
.verdict {
  background: var(--wash); border-left: 3px solid var(--blue); padding: 10px 14px; max-width: none;
}

dl { display: flex; flex-wrap: wrap; gap: 8px 44px; margin: 18px 0 }
dt { font-size: 13px }
dd { font-size: 22px; font-weight: 600; margin: 0 }
nav { display: flex; flex-wrap: wrap; gap: 2px 16px; font-size: 13px }
a, summary { color: var(--blue); text-decoration: none; cursor: pointer }
a:hover, summary:hover { text-decoration: underline }
details { margin: 10px 0 }

.scroll { overflow-x: auto; margin: 12px 0 }
table { border-collapse: collapse; font-size: 13.5px; font-variant-numeric: tabular-nums }
th, td { padding: 5px 20px 5px 6px; text-align: left; border-bottom: 1px solid var(--rule) }
th { border-bottom-color: var(--ink); vertical-align: bottom }
td { white-space: nowrap; vertical-align: top }
.prose td { white-space: normal; overflow-wrap: anywhere; min-width: 9em }
tbody tr:hover { background: var(--wash) }
.settings :is(th, td) { padding-right: 10px; font-size: 12.5px }
.settings td:first-child { white-space: normal; overflow-wrap: anywhere; min-width: 12em }
.bar { width: 320px }
.bar div { height: 10px; margin-top: 5px; min-width: 1px; background: var(--blue) }

figure { margin: 0 }
.plots { display: flex; flex-wrap: wrap; gap: 8px 32px; align-items: flex-start }
.plots > * { max-width: 100% }
.plot svg { display: block; max-width: 100%; height: auto }
figcaption { font-size: 12px; line-height: 1.35; margin-top: 4px }
figcaption > * { display: block }
img { display: block; max-width: 100% }
.tissue {
  display: grid; grid-template-columns: repeat(auto-fill, minmax(160px, 1fr));
  gap: 14px; margin: 12px 0;
}
.tissue img { width: 100%; aspect-ratio: 1; object-fit: contain; background: var(--wash) }

article { border: 1px solid var(--rule); border-radius: 6px; padding: 10px 14px; margin: 10px 0 }
article p { margin: 0; max-width: none }
article p > * { display: inline-block; margin-right: 6px }
article .note { font-size: 13px }
.tiles {
  display: grid; grid-template-columns: repeat(auto-fill, minmax(134px, 1fr));
  gap: 10px; margin-top: 8px;
}
.tiles img { width: 100% }
.tiles figure > img:hover { position: relative; z-index: 1; transform: scale(1.65) }
.overview div { position: relative; width: fit-content; margin: auto }
.overview img { width: auto; max-height: 176px }
.overview i {
  position: absolute; transform: translate(-50%, -50%); width: 14px; border-radius: 50%;
  font: 600 10px/14px sans-serif; text-align: center; color: white; background: var(--ink);
}

@media print {
  nav { display: none }
  body { padding: 0; print-color-adjust: exact }
  td { white-space: normal }
  article, figure, tr { break-inside: avoid }
  h2, h3 { break-after: avoid }
}
"""
