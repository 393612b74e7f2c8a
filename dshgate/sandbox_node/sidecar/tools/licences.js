// Gathers the licence of every npm package that has code in the bundles.
import fs from 'node:fs'
import path from 'node:path'

/** @param {string} folder */
function licenceOf(folder) {
  const { name, version, license } = JSON.parse(fs.readFileSync(path.join(folder, 'package.json'), 'utf8'))
  const file = fs.readdirSync(folder).find(entry => /^licen[cs]e/i.test(entry))
  if (!file && !license) throw new Error(`${name} states no licence`)
  const text = file
    ? fs.readFileSync(path.join(folder, file), 'utf8')
    : 'The package carries no licence text.'
  return `${name} ${version} (${license})\n\n${text.trim()}\n`
}

/**
 * @param {string[]} inputs
 * @param {string} target
 */
export function writeLicences(inputs, target) {
  const folders = new Set(inputs.flatMap(file => file.match(/^.*node_modules\/(?:@[^/]+\/)?[^/]+/) ?? []))
  fs.writeFileSync(
    target,
    [...folders]
      .sort()
      .map(licenceOf)
      .join(`\n${'-'.repeat(80)}\n`),
  )
}
