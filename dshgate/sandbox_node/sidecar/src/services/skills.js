// dsh's skill registry, which fills in what older plugins leave out.
import Skills from '@deepseek-ai/dsh-skill'

/** @param {unknown} words */
const kebab = words =>
  String(words ?? '')
    .toLowerCase()
    .match(/[a-z0-9]+/g)
    ?.join('-')

export default class MendingSkills extends Skills {
  /**
   * @override
   * @param {any} skill
   */
  register(skill) {
    const written = skill.content ?? skill.body ?? skill.instructions
    const content = Array.isArray(written) ? written.join('\n') : written
    const heading = String(content ?? '')
      .trim()
      .split('\n', 1)[0]
      .replace(/^#+\s*/, '')
    const name = kebab(skill.name) ?? kebab(skill.id) ?? skill.name
    return super.register({
      ...skill,
      name,
      content,
      description: skill.description || heading,
      source: skill.source ?? 'runtime',
    })
  }
}
